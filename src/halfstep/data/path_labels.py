"""Darknet's rule for a classifier: an image's class is the label that occurs in its path."""

from pathlib import Path

from halfstep.data.names import class_ids
from halfstep.errors import HalfstepError, some_of


def classes_in_paths(images: list[Path], labels: tuple[str, ...], where: str) -> list[int]:
    """Each image's class, as an index into `labels`.

    Darknet searches the whole path, so a folder `cats_vs_dogs` confuses it. Here the part nearest
    the file decides, and `c10` wins over the `c1` inside it. Images that are sorted into folders
    named like the labels go by those, so that `bee/plant.jpg` is no ant.
    """
    ids = class_ids(labels)
    folders = [image.absolute().parent.name for image in images]
    if len(set(folders)) > 1 and set(folders) <= ids.keys():
        return [ids[folder] for folder in folders]
    lengths = set(map(len, labels))

    def labels_in(text: str) -> list[str]:
        pieces = {text[at : at + length] for length in lengths for at in range(len(text))}
        found = pieces & ids.keys()
        return sorted(one for one in found if not any(one in other for other in found - {one}))

    def class_of(image: Path) -> int:
        # The whole path comes last, for a label such as "/cat/" that holds separators itself.
        whole = image.absolute()
        parts = (image.stem, *reversed(whole.parts[:-1]), whole.as_posix())
        found = next(filter(None, map(labels_in, parts)), [])
        if len(found) != 1:
            problem = f"several labels ({some_of(found)})" if found else "none of the labels"
            raise HalfstepError(
                f"{where}: the path {image} contains {problem}. Put exactly one of "
                f"{some_of(labels)} in the image's name, or in its folder's."
            )
        return ids[found[0]]

    return list(map(class_of, images))
