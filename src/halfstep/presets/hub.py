"""A pretrained backbone's tensors and settings, from the Hugging Face hub or a local file."""

import json
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from halfstep import limits
from halfstep.errors import HalfstepError, warn
from halfstep.files import read_bytes
from halfstep.formats import tensor_file
from halfstep.formats.arrays import Array, check_finite

_WEIGHTS, _CONFIG = "model.safetensors", "config.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Pretrained:
    source: str
    tensors: dict[str, Array]
    """Under timm's names."""
    architecture: str | None = None
    """timm's name for it, if a config.json gives one."""
    mean: tuple[float, ...] = _IMAGENET_MEAN
    std: tuple[float, ...] = _IMAGENET_STD


def read_pretrained(source: str) -> Pretrained:
    """`source` is a safetensors file, a folder with a model.safetensors, or a name on the hub."""
    config: Path | None
    if os.path.exists(source) or source.endswith(".safetensors") or not _HUB_NAME.fullmatch(source):
        weights = Path(source, _WEIGHTS) if os.path.isdir(source) else Path(source)
        if not weights.exists():
            raise HalfstepError(
                f"{weights}: there is no such file. --backbone takes a .safetensors file, a name "
                "on the Hugging Face hub such as timm/resnet50.a1_in1k, or random."
            )
        config = beside if (beside := weights.with_name(_CONFIG)).exists() else None
    else:
        weights, config = _from_hub(source)
    tensors = tensor_file.read_foreign(weights)
    check_finite({key: each for key, each in tensors.items() if each.size}, weights)
    return _configured(source, tensors, config) if config else Pretrained(source, tensors)


def _configured(source: str, tensors: dict[str, Array], path: Path) -> Pretrained:
    try:
        with limits.bounded_nesting(path):
            config = json.loads(read_bytes(path, limits.TEXT_FILE))
        if "architecture" not in config:  # Not timm's.
            return Pretrained(source, tensors)
        settings = config.get("pretrained_cfg", config)
        mean, std = (tuple(map(float, settings[key])) for key in ("mean", "std"))
        if not len(mean) == len(std) == 3 or not all(0 < each < 256 for each in std):
            raise ValueError("it needs three means and three positive deviations")
        return Pretrained(source, tensors, str(config["architecture"]), mean, std)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise HalfstepError(
            f"{path}: it does not give the backbone's mean and std ({error}). Correct it, or "
            "remove it to use ImageNet's."
        ) from None


def _from_hub(name: str) -> tuple[Path, Path | None]:
    try:
        weights = _download(name, _WEIGHTS)
    except Exception as error:  # The client's, its HTTP library's or the disk's.
        if getattr(getattr(error, "response", None), "status_code", 0) in (401, 403, 404):
            raise HalfstepError(
                f"{name}: there is no such file, and the Hugging Face hub has no public {_WEIGHTS} "
                "under this name. Check it, or leave out --backbone."
            ) from None
        raise HalfstepError(
            f"{name}: cannot download this backbone ({type(error).__name__}). On a machine with a "
            f"connection, download https://huggingface.co/{name}/resolve/main/{_WEIGHTS} and give "
            "that file as --backbone. Or start from random weights with --backbone random, which "
            "needs far more images and time."
        ) from None
    with suppress(Exception):
        return weights, _download(name, _CONFIG)
    warn(f"{name}: cannot download its {_CONFIG}, so it gets ImageNet's mean and std.")
    return weights, None


def _download(name: str, file: str) -> Path:
    """A file that is in the cache costs no request, and so needs no connection."""
    import huggingface_hub

    if isinstance(cached := huggingface_hub.try_to_load_from_cache(name, file), str):
        return Path(cached)
    log = logging.getLogger("huggingface_hub")
    level = log.level
    log.setLevel(logging.ERROR)  # It would log each retry.
    try:
        return Path(huggingface_hub.hf_hub_download(name, file))
    finally:
        log.setLevel(level)
