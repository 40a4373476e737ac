import pytest

from halfstep.data.sources import open_dataset, open_for_training
from halfstep.errors import HalfstepError, HalfstepWarning


def images(*names):
    return dict.fromkeys(names)


def test_class_folders_are_numbered_alike_in_every_split(tree):
    files = images("Train/dog/1.jpg", "Train/cat/x/2.PNG", "Train/cat/3.jpg", "val/dog/4.jpg")
    clutter = {"Train/.cache/5.jpg": None, "Train/cat/Thumbs.db": b"", "test/6.jpg": None}
    training, val = open_for_training(tree(files | clutter))
    assert training.names == val.names == ("cat", "dog")
    assert [path.stem for path in training.images] == ["3", "2", "1"]
    assert (training.labels.tolist(), val.labels.tolist()) == ([0, 0, 1], [1])


def test_bare_class_folders_are_scored_on_themselves_and_say_so(tree):
    root = tree(images("10/a.jpg", "9/b.jpg"))
    with pytest.warns(HalfstepWarning, match="scoring uses the training images"):
        assert open_dataset(root).names == ("9", "10")


def test_a_class_may_be_called_train(tree):
    dataset = open_dataset(tree(images("train/a.jpg", "car/b.jpg")), "train")
    assert dataset.names == ("car", "train")


def test_a_names_file_orders_class_folders_and_loose_images_are_reported(tree):
    root = tree(images("cat/a.jpg", "dog/b.jpg", "c.jpg") | {"pets.names": "dog\ncat"})
    with pytest.warns(HalfstepWarning, match=r"left out 1 image .*c\.jpg"):
        dataset = open_dataset(root, "train")
    assert ([path.stem for path in dataset.images], dataset.labels.tolist()) == (["b", "a"], [0, 1])


@pytest.mark.parametrize(
    ("present", "asked", "expected"),
    [
        ("train val test", None, "val"),
        ("train val test", "test", "test"),
        ("train val test", "valid", "val"),
        ("train val test", "train", "train"),
        ("training testing", None, "test"),
        ("training testing", "train", "training"),
        ("train valid", "test", "valid"),
    ],
)
def test_splits_are_chosen_by_their_usual_names(tree, present, asked, expected):
    root = tree(images(*(f"{split}/cat/a.jpg" for split in present.split())))
    assert open_dataset(root, asked).split == expected


def test_an_absent_split_lists_the_others(tree):
    root = tree(images("train/cat/a.jpg", "test/cat/a.jpg"))
    with pytest.raises(HalfstepError, match="no `val` split, only test, train"):
        open_dataset(root, "val")


def test_a_folder_stands_for_the_one_description_in_it(tree):
    files = {"x.data": "classes=1\nvalid=list", "list": "a.jpg", "a.jpg": None, "a.txt": ""}
    assert len(open_dataset(tree(files))) == 1
    with pytest.raises(HalfstepError, match=r"x\.data, y\.yaml\. Give one"):
        open_dataset(tree({"y.yaml": ""}))


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        (images("a.jpg"), "nowhere", "no such file or folder. Give a Darknet"),
        (images("a.jpg"), "a.jpg", "does not describe a data set"),
        (images("a.jpg"), ".", "found no data set"),
        (images("images/a.jpg") | {"labels/a.txt": ""}, ".", "found no data set"),
        (images("train/images/a.jpg") | {"train/labels/a.txt": ""}, ".", "found no data set"),
        (images("V/JPEGImages/a.jpg") | {"V/Annotations/a.xml": ""}, ".", "VOC folders are inside"),
    ],
)
def test_what_is_no_data_set_is_refused(tree, files, source, message):
    with pytest.raises(HalfstepError, match=message):
        open_dataset(tree(files) / source)
