import numpy as np
import pytest

from halfstep.data.names import in_sorted_order, read_names
from halfstep.data.renumbering import match_classes, renumbered
from halfstep.data.samples import ClassificationSet
from halfstep.data.sources import open_dataset
from halfstep.errors import HalfstepError, HalfstepWarning


def test_names_are_read_as_people_save_them(tree):
    text = "\ufeff# pets\r\ncat  \r\n\r\nroad\xa0sign # red\r\nC#\r\n#\r\nitem #2\r\npin\u0303a"
    names = read_names(tree({"a.names": text}) / "a.names")
    assert names == ("cat", "road sign", "C#", "#", "item #2", "piña")


def test_numbers_sort_by_value_and_words_as_text():
    assert in_sorted_order(["10", "2", "1"]) == ("1", "2", "10")
    assert in_sorted_order(["b", "B", "a", "b"]) == ("B", "a", "b")


@pytest.mark.parametrize(
    ("own", "model", "expected"),
    [
        ("cat,dog", "dog,bird,cat", [2, 0]),
        ("Dining Table,airplane", "aeroplane,diningtable", [1, 0]),
        ("crane,crane", "crane,crane", [0, 1]),
        ("a,A", "A,a", [1, 0]),
        ("0,1", "cat,dog,bird", [0, 1]),
        ("cat,dog", "0,1", [0, 1]),
        ("cat,dog,bird", "dog", [-1, 0, -1]),
    ],
)
def test_classes_are_matched(own, model, expected):
    assert match_classes(tuple(own.split(",")), tuple(model.split(",")), "set") == expected


def test_order_decides_between_lists_of_one_length_and_says_so():
    with pytest.warns(HalfstepWarning, match="'dog' as 'Hund'"):
        assert match_classes(("cat", "dog"), ("cat", "Hund"), "set") == [0, 1]


def test_unrelated_classes_are_refused():
    with pytest.raises(HalfstepError, match=r"none of its 2 classes \(cat, dog\).*--names"):
        match_classes(("cat", "dog"), ("a", "b", "c"), "set")


def test_images_of_classes_that_the_model_lacks_are_left_out():
    images = np.arange(4, dtype=np.uint8).reshape(4, 1, 1, 1)
    dataset = ClassificationSet(("a", "b", "c"), images, np.array([0, 1, 2, 0]))
    with pytest.warns(HalfstepWarning, match="left out 1 image of .*: b"):
        found = renumbered(dataset, ("c", "a"), "set")
    assert (found.images.ravel().tolist(), found.labels.tolist()) == ([0, 2, 3], [1, 0, 1])


def test_a_voc_model_is_scored_on_its_twenty_classes_of_coco(shared):
    source = shared / "data/datasets/coco/annotations/instances_val2017.json"
    whole = open_dataset(source)
    with pytest.warns(HalfstepWarning, match="classes that the model lacks"):
        part = open_dataset(source, names=read_names(shared / "data/darknet/names/voc.names"))

    def boxes(dataset, name):
        index = dataset.names.index(name)
        return np.concatenate([one.boxes[one.classes == index] for one in dataset.samples])

    for theirs, ours in {"person": "person", "tv": "tvmonitor", "couch": "sofa"}.items():
        assert len(boxes(part, ours))
        assert np.array_equal(boxes(part, ours), boxes(whole, theirs))
