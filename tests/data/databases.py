"""Small LMDB databases, written as Caffe's tools write them."""

import cv2
import lmdb
import numpy as np

from halfstep.formats.caffe import schema


def datum(bgr, label=0, encoded=False):
    if encoded:
        return schema.new(
            "Datum", data=cv2.imencode(".png", bgr)[1].tobytes(), label=label, encoded=True
        )
    height, width, channels = bgr.shape
    planes = bgr.transpose(2, 0, 1)
    values = {"data": planes.tobytes()} if bgr.dtype == np.uint8 else {"float_data": planes.ravel()}
    return schema.new("Datum", channels=channels, height=height, width=width, label=label, **values)


def annotated(bgr, objects):
    """`objects` are rows of label, left, top, right and bottom."""
    record = schema.new("AnnotatedDatum", datum=datum(bgr, encoded=True))
    for label, *sides in objects:
        box = record.annotation_group.add(group_label=label).annotation.add().bbox
        box.xmin, box.ymin, box.xmax, box.ymax = sides
    return record


def write_database(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        lmdb.open(str(path), map_size=1 << 26) as environment,
        environment.begin(write=True) as out,
    ):
        for index, record in enumerate(records):
            value = record if isinstance(record, bytes) else record.SerializeToString()
            out.put(f"{index:08}_image".encode(), value)
    return path
