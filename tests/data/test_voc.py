import re
from collections import Counter

import numpy as np
import pytest

from halfstep.data.sources import open_dataset, open_for_training
from halfstep.errors import HalfstepError, HalfstepWarning

SIZE = "<size><width>60</width><height>40</height></size>"
BOX = "<bndbox><xmin>15</xmin><ymin>10</ymin><xmax>45.0</xmax><ymax>20</ymax></bndbox>"


def xml(name, head=SIZE, box=BOX):
    return f"<annotation>{head}\n<object><name>{name}</name>\n{box}</object></annotation>"


FOLDER = {
    **dict.fromkeys(["JPEGImages/a.jpg", "JPEGImages/b.PNG", "JPEGImages/c.jpg"]),
    "Annotations/a.xml": xml("dog"),
    "Annotations/b.xml": xml("cat"),
    "Annotations/c.xml": xml("emu"),
}


def lists(**splits):
    return {f"ImageSets/Main/{name}.txt": "\n".join(stems) for name, stems in splits.items()}


@pytest.mark.parametrize(
    ("present", "expected"),
    [
        (lists(train="a", val="b", trainval="ab", test="c", cat_test="c"), ["trainval", "test"]),
        (lists(train="a", val="b", trainval="ab"), ["train", "val"]),
        (lists(train="a", test="c"), ["train", "test"]),
    ],
)
def test_training_and_scoring_never_overlap_and_share_their_classes(tree, present, expected):
    parts = open_for_training(tree(FOLDER | present))
    assert [part.split for part in parts] == expected
    assert [part.names for part in parts] == [("cat", "dog", "emu")] * 2


def test_without_lists_every_annotated_image_is_taken(tree):
    root = tree({"a.jpg": None, "a.xml": xml("dog"), "b.jpg": None, "classes.txt": "emu\ndog"})
    with pytest.warns(HalfstepWarning) as caught:
        dataset = open_dataset(root)
    assert "left out 1 image without an XML file" in str(caught[0].message)
    assert "training images" in str(caught[1].message)
    assert (dataset.names, dataset.samples[0].classes.tolist()) == (("emu", "dog"), [1])


@pytest.mark.parametrize(
    "text",
    [
        xml("emu"),
        "\ufeff\r\n<?xml version='1.0' encoding='utf-16'?>" + xml(" emu\n"),
        xml("emu", head=""),
        xml("emu", head=SIZE.replace("60", "0")),
        xml("emu", head="<size><width>40</width><height>60</height></size>"),
        xml("emu", head=SIZE + "<filename>a.jpg</filename>"),
        xml("emu", box=f"<part><name>head</name>{BOX.replace('15', '30')}</part>{BOX}"),
    ],
    ids=["clean", "untidy", "no size", "zero size", "size before EXIF", "stale name", "part"],
)
def test_boxes_are_fractions_of_the_image(tree, text):
    root = tree(FOLDER | lists(test=["JPEGImages\\c.jpg "]) | {"Annotations/c.xml": text})
    [sample] = open_dataset(root).samples
    assert (sample.path.name, sample.classes.tolist()) == ("c.jpg", [2])
    assert sample.boxes.tolist() == [[0.5, 0.375, 0.5, 0.25]]


def declaring(tree, declared, name, saved_as):
    text = f'<?xml version="1.0" encoding="{declared}"?>\r\n{xml(name)}'
    return tree({"a.jpg": None, "a.xml": text.encode(saved_as)})


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("GBK", "安全帽"), ("Shift_JIS", "犬"), ("windows-1251", "кот"), ("ISO-8859-1", "café")],
)
def test_the_declared_encoding_is_obeyed(tree, encoding, name):
    assert open_dataset(declaring(tree, encoding, name, encoding), "train").names == (name,)


@pytest.mark.parametrize(("name", "saved_as"), [("猫", "gbk"), ("汽车", "utf-8")])
def test_a_file_that_can_be_read_in_two_ways_is_refused_unless_it_has_a_bom(tree, name, saved_as):
    with pytest.raises(HalfstepError, match="declares GBK, but it is valid UTF-8"):
        open_dataset(declaring(tree, "GBK", name, saved_as), "train")
    assert open_dataset(declaring(tree, "GBK", name, "utf-8-sig"), "train").names == (name,)


@pytest.mark.parametrize("declared", ["GBK", "no-such-codec"])
def test_a_wrong_declaration_is_refused(tree, declared):
    with pytest.raises(HalfstepError, match=rf"a\.xml: it declares {declared}.*Save as UTF-8"):
        open_dataset(declaring(tree, declared, "café", "cp1252"), "train")


def test_difficult_objects_are_flagged(tree):
    hard = {"Annotations/c.xml": xml("emu", box=BOX + "<difficult>1</difficult>")}
    samples = open_dataset(tree(FOLDER | lists(test="ac") | hard)).samples
    assert [sample.difficult.tolist() for sample in samples] == [[False], [True]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"Annotations/c.xml": xml("emu")[:-5]}, "c.xml:3: this is not valid XML"),
        ({"Annotations/c.xml": xml("emu", box="")}, "c.xml:2: .*0 <bndbox>"),
        ({"Annotations/c.xml": xml("")}, "c.xml:2: .*<name> is empty"),
        ({"Annotations/c.xml": xml("emu", box=BOX.replace(".", ","))}, "c.xml:3: .*decimal comma"),
        (
            {"Annotations/c.xml": xml("emu", box=re.sub(r"(\d\d)[.0]*", r".\1", BOX))},
            "c.xml:2: .*like fractions",
        ),
        ({"voc.names": "cat\ndog"}, "c.xml:2: the class 'emu' is not in"),
        (lists(test="cx"), "test.txt:2: cannot find the image x .*JPEGImages"),
    ],
)
def test_mistakes_are_located(tree, changes, message):
    with pytest.raises(HalfstepError, match=message):
        open_dataset(tree(FOLDER | lists(test="c") | changes))


def test_bccd_has_its_published_counts_less_two_empty_boxes(shared):
    with pytest.warns(HalfstepWarning, match=r"2 boxes of zero .*00338\.xml:\d+.*00343\.xml:\d+"):
        training, test = open_for_training(shared / "data/datasets/bccd")
    classes = np.concatenate([one.classes for one in (*training.samples, *test.samples)])
    assert (len(training), len(test)) == (292, 72)
    assert Counter(test.names[k] for k in classes) == {"RBC": 4153, "WBC": 372, "Platelets": 361}
