import pytest

from halfstep.data.sources import open_dataset, open_for_training
from halfstep.errors import HalfstepError

FILES = {
    "train/images/a.jpg": None,
    "train/labels/a.txt": "0 .5 .5 .5 .5",
    "valid/images/b.jpg": None,
    "valid/labels/b.txt": "1 .5 .5 .25 .25",
    "val.txt": "./valid/images/b.jpg",
    "words.txt": "no\n007",
}
SPLITS = "train: train/images\nval: valid/images\n"


@pytest.mark.parametrize(
    "text",
    [
        SPLITS + "nc: 2\nnames: [no, 007]\ntest:\ndownload: exit(1)",
        "\ufeff"
        + SPLITS.replace("/", "\\").replace("\n", " # x\r\n")
        + "names:\n\t1: 007\n\t0: no",
        SPLITS.replace(": ", ": ../") + "names:\n- 'no'\n- '007'",
        SPLITS + "path: /the/authors/machine\nnames:\xa0words.txt",
        "path: ../set\ntrain: [train/images]\nval: val.txt\nnames: [no, 007]",
    ],
)
def test_the_usual_forms_read_alike(tree, text):
    training, val = open_for_training(tree(FILES | {"data.yaml": text}) / "data.yaml")
    assert training.names == val.names == ("no", "007")
    assert [sample.path.name for sample in (*training.samples, *val.samples)] == ["a.jpg", "b.jpg"]
    assert val.samples[0].boxes.tolist() == [[0.5, 0.5, 0.25, 0.25]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SPLITS + "names: [a, b]\nval: x", r"data.yaml:4: duplicate key: `val`.*data.yaml:2"),
        (SPLITS + "nc: 3\nnames: [a, b]", "data.yaml:3: `nc` is 3, but there are 2"),
        (SPLITS + "names: {0: a, 2: b}", "data.yaml:3: `names` has no class 1"),
        (SPLITS + "names: a, b", "data.yaml:3: .*neither a list nor a file"),
        (SPLITS, "names no classes"),
        ("nc: 2\nval: gone", "data.yaml:2: cannot find gone"),
        ("nc: 2\nval: valid/labels", "data.yaml:2: .* has no images"),
        ('nc: 2\nval: "C:\\images"', "data.yaml:2: this is not valid YAML.*backslashes"),
        (SPLITS + "nc: 1", r"b\.txt:1: class 1 is out of range"),
    ],
)
def test_mistakes_are_located(tree, text, message):
    with pytest.raises(HalfstepError, match=message):
        open_dataset(tree(FILES | {"data.yaml": text}) / "data.yaml")
