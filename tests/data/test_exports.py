"""Folders laid out as labelling tools export them. Each holds one dog in the same place."""

import json

import pytest

from halfstep.data.sources import open_dataset
from halfstep.errors import HalfstepError

NAMES, LABEL = "cat\ndog\n", "1 0.500000 0.500000 0.500000 0.250000\n"
XML = """<annotation verified="yes"><folder/><filename>frame 1.jpg</filename>
<path>C:\\Users\\me\\frame 1.jpg</path><size><width>60</width><height>40</height><depth/></size>
<object><name>dog</name><occluded>0</occluded>
<bndbox><xmin>15.00</xmin><xmax>45.00</xmax><ymin>15.00</ymin><ymax>25.00</ymax></bndbox>
<attributes><attribute><name>rotation</name><value>0.0</value></attribute></attributes>
</object></annotation>"""


def coco(file_name, first_id):
    return json.dumps(
        {
            "info": {"year": ""},
            "images": [{"id": 0, "file_name": file_name, "width": 60, "height": 40}],
            "categories": [{"id": first_id, "name": "cat"}, {"id": first_id + 1, "name": "dog"}],
            "annotations": [
                {"image_id": 0, "category_id": first_id + 1, "bbox": [15, 15, 30, 10], "ignore": 0}
            ],
        }
    )


EXPORTS = {
    "LabelImg, YOLO": ("", {"a.jpg": None, "a.txt": LABEL, "classes.txt": NAMES}),
    "LabelImg, VOC": ("", {"a.jpg": None, "a.xml": XML}),
    "Label Studio, YOLO": (
        "",
        {"images/a.jpg": None, "labels/a.txt": LABEL, "classes.txt": NAMES, "notes.json": "{}"},
    ),
    "Label Studio, COCO": (
        "result.json",
        {"images/a.jpg": None, "result.json": coco("/data/upload/1/a.jpg", 0)},
    ),
    "CVAT, YOLO": (
        "obj.data",
        {
            "obj.data": "classes = 2\ntrain = data/train.txt\nnames = data/obj.names\n",
            "obj.names": NAMES,
            "train.txt": "data/obj_train_data/a.PNG\n",
            "obj_train_data/a.PNG": None,
            "obj_train_data/a.txt": LABEL,
        },
    ),
    "CVAT, VOC": (
        "",
        {
            "JPEGImages/a.PNG": None,
            "Annotations/a.xml": XML,
            "ImageSets/Main/default.txt": "a\n",
            "ImageSets/Main/dog_default.txt": "a  1\n",
            "labelmap.txt": "# label:color_rgb:parts:actions\ndog:1,2,3::\n",
        },
    ),
    "CVAT, COCO": (
        "",
        {"images/default/a.jpg": None, "annotations/instances_default.json": coco("a.jpg", 1)},
    ),
    "Roboflow, YOLO": (
        "",
        {
            "data.yaml": "train: ../train/images\nnc: 2\nnames: ['cat', 'dog']\nroboflow:\n  a: 1",
            "train/images/a_jpg.rf.0f.jpg": None,
            "train/labels/a_jpg.rf.0f.txt": LABEL.strip(),
        },
    ),
    "Roboflow, COCO": ("", {"train/a.jpg": None, "train/_annotations.coco.json": coco("a.jpg", 1)}),
}


@pytest.mark.parametrize(("source", "files"), EXPORTS.values(), ids=EXPORTS)
def test_an_export_is_read_as_it_is_unpacked(tree, source, files):
    clutter = {".DS_Store": b"\0", "__MACOSX/._a.jpg": b"\0", "Thumbs.db": b"\0"}
    dataset = open_dataset(tree(files | clutter) / source, "train")
    [sample] = dataset.samples
    assert sample.boxes.tolist() == [[0.5, 0.5, 0.5, 0.25]]
    assert [dataset.names[index] for index in sample.classes] == ["dog"]


def test_a_voc_folder_for_each_split_is_pointed_out(tree):
    root = tree({"train/a.jpg": None, "train/a.xml": XML, "valid/b.jpg": None, "valid/b.xml": XML})
    with pytest.raises(HalfstepError, match=r"VOC folders are inside it. Give .*train, .*valid"):
        open_dataset(root)
