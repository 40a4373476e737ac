"""SSD's label maps: the name of each label."""

from halfstep import limits
from halfstep.errors import HalfstepError
from halfstep.files import StrPath
from halfstep.formats.caffe.text import read_message
from halfstep.formats.lines import as_name


def read_label_map(path: StrPath, background: int = 0) -> tuple[str, ...]:
    """The names of the classes: all labels but the background's, in their order."""
    text = read_message(path, "LabelMap")
    names: dict[int, str] = {}
    for index, item in enumerate(text.message.item):
        name = as_name(item.display_name or item.name)
        if not name or not item.HasField("label") or item.label < 0:
            text.inside("item", index).fail(
                "the item needs a name and a label from 0 up. Add them."
            )
        # Several names may share a label, to merge the classes of a data set.
        names.setdefault(item.label, name)
    names.pop(background, None)
    if not names:
        raise HalfstepError(f"{path}: it names no class but the background. Add an item for each.")
    limits.CLASSES.check(max(names), path)
    if max(names) > len(names) * 1000:
        raise HalfstepError(f"{path}: it has the label {max(names)}. Number the classes from 1.")
    labels = (label for label in range(max(names) + 1) if label != background)
    return tuple(names.get(label, f"label {label}") for label in labels)
