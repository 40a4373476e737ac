"""What a user asks for: a preset, a loss scale and per-layer rules, and their text form."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from halfstep import limits
from halfstep.errors import HalfstepError, check_version, place, warn
from halfstep.files import StrPath, read_text

VERSION = 1
TYPES = ("fp32", "fp16", "bf16")
MATHS = (*TYPES, "tf32", "int16")
ROUNDINGS = ("kahan", "stochastic")
_LINE = 96


@dataclass(frozen=True)
class Settings:
    """What one layer stores its activations and gradients in, and the least it computes in."""

    forward_type: str
    forward_math: str
    backward_type: str
    backward_math: str

    @classmethod
    def of(cls, storage: str, arithmetic: str | None = None) -> "Settings":
        """The same settings in both directions."""
        return cls(storage, arithmetic or storage, storage, arithmetic or storage)

    def __str__(self) -> str:
        forward, backward = (
            storage if storage == arithmetic else f"{storage}/{arithmetic}"
            for storage, arithmetic in [
                (self.forward_type, self.forward_math),
                (self.backward_type, self.backward_math),
            ]
        )
        return forward if forward == backward else f"{forward}, backward {backward}"


FP32 = Settings.of("fp32")
PRESETS = {
    "auto": Settings.of("auto"),
    "fp32": FP32,
    "tf32": Settings.of("fp32", "tf32"),
    "fp16": Settings.of("fp16"),
    "bf16": Settings.of("bf16"),
    "pure-fp16": Settings.of("fp16"),
    "pure-bf16": Settings.of("bf16"),
    "int16": Settings.of("fp16", "int16"),
    "int8": Settings("int8", "int8", "auto", "auto"),
}


@dataclass(frozen=True, kw_only=True)
class Rule:
    """Settings for the layers that match, and for all layers inside them.

    A type given without its math sets both. The two directions never inherit from each other.
    """

    match: str | None = None
    """A glob on the layer's name."""
    kind: str | None = None
    """A glob on its class, in any case. `BatchNorm` also covers `BatchNorm2d` and the like."""
    forward_type: str | None = None
    forward_math: str | None = None
    backward_type: str | None = None
    backward_math: str | None = None

    def __post_init__(self) -> None:
        for key in ("match", "kind"):
            if not isinstance(value := getattr(self, key), str | None):
                raise _Refusal(key, f'{key} = {value!r} is not text. Write {key} = "{value}".')
        if self.kind == "" or (self.match is None and self.kind is None):
            raise _Refusal(None, 'a rule names no layers. Add match = "NAME" or kind = "CLASS".')
        settings = [each.name for each in fields(Settings)]
        if all(getattr(self, key) is None for key in settings):
            raise _Refusal(None, f"the rule for {self} sets nothing. Add {_either(settings)}.")
        for key in settings:
            if (value := getattr(self, key)) is not None:
                choices: tuple[str, ...] = TYPES if key.endswith("type") else MATHS
                choices += ("int8",) * (key == "forward_type")
                object.__setattr__(self, key, _choose(key, value, choices))
        if self.forward_type == "int8" and self.forward_math:
            raise _Refusal("forward_math", "int8 is its own math. Leave forward_math out.")

    def __str__(self) -> str:
        selectors = {"match": self.match, "kind": self.kind}
        return ", ".join(f'{key} = "{glob}"' for key, glob in selectors.items() if glob is not None)

    def selects(self, name: str, kind: str) -> bool:
        if self.match is not None and not fnmatchcase(name, self.match):
            return False
        kinds = (kind.lower(), re.sub(r"[123]d$", "", kind.lower()))
        return self.kind is None or any(fnmatchcase(each, self.kind.lower()) for each in kinds)

    def apply(self, settings: Settings) -> Settings:
        return Settings(
            self.forward_type or settings.forward_type,
            self.forward_math or self.forward_type or settings.forward_math,
            self.backward_type or settings.backward_type,
            self.backward_math or self.backward_type or settings.backward_math,
        )


@dataclass(frozen=True)
class Policy:
    """A preset and its exceptions. Later rules win."""

    base: str = "auto"
    rules: Sequence[Rule] = ()
    loss_scale: str | float = "auto"
    """`dynamic`, `off`, a number, or `auto`: dynamic where any gradient is held in FP16."""
    rounding: str = "kahan"
    """How the `pure-` presets keep updates that are smaller than a weight's last bit."""
    calibration: str | None = field(default=None, repr=False)
    """What INT8 needs to know of one model's activations, as `halfstep tune` writes it."""

    def __post_init__(self) -> None:
        if not isinstance(self.rules, list | tuple) or not all(
            isinstance(rule, Rule) for rule in self.rules
        ):
            raise _Refusal("rules", f"rules is {self.rules!r}. Pass a list of halfstep.Rule.")
        object.__setattr__(self, "base", _choose("base", self.base, tuple(PRESETS)))
        object.__setattr__(self, "rules", tuple(self.rules))
        object.__setattr__(self, "loss_scale", _loss_scale(self.loss_scale))
        object.__setattr__(self, "rounding", _choose("rounding", self.rounding, ROUNDINGS))
        if not isinstance(self.calibration, str | None):
            raise _Refusal("calibration", "calibration is not text. Let `halfstep tune` write it.")
        if self.calibration:
            object.__setattr__(self, "calibration", "".join(self.calibration.split()))

    def __str__(self) -> str:
        count = len(self.rules)
        return f"{self.base} with {count} rule{'s' * (count > 1)}" if count else self.base

    @property
    def weight_type(self) -> str:
        """What the weights are kept and updated in."""
        return self.base.removeprefix("pure-") if self.base.startswith("pure-") else "fp32"

    @property
    def uses_int8(self) -> bool:
        return self.base == "int8" or any(rule.forward_type == "int8" for rule in self.rules)

    def without_int8(self) -> "Policy":
        """With `auto` in place of that base, and without the rules that ask for it."""
        rules = [rule for rule in self.rules if rule.forward_type != "int8"]
        base = "auto" if self.base == "int8" else self.base
        return replace(self, base=base, rules=rules, calibration=None)

    def as_json(self) -> dict[str, Any]:
        """The keys of a policy file."""
        return {
            "version": VERSION,
            "base": self.base,
            "loss_scale": self.loss_scale,
            "rounding": self.rounding,
            "layer": [
                {key: value for key, value in asdict(rule).items() if value is not None}
                for rule in self.rules
            ],
        } | ({"calibration": {"data": self.calibration}} if self.calibration else {})

    def as_toml(self) -> str:
        def lines(table: Mapping[str, Any]) -> str:
            return "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in table.items())

        top = self.as_json()
        rules, _ = top.pop("layer"), top.pop("calibration", None)
        text = "\n[[layer]]\n".join(map(lines, [top, *rules]))
        if data := self.calibration:
            wrapped = "\n".join(data[at : at + _LINE] for at in range(0, len(data), _LINE))
            text += f'\n[calibration]\ndata = """\n{wrapped}\n"""\n'
        return text

    @classmethod
    def from_json(cls, table: Mapping[str, Any]) -> "Policy":
        version = table.get("version", VERSION)
        if type(version) is not int or version < 1:
            raise _Refusal("version", f"version = {version!r} is unknown. Write {VERSION}.")
        check_version("the policy", version, VERSION, partial(_Refusal, "version"))
        _check_keys(table, ["version", "base", "loss_scale", "rounding", "layer", "calibration"])
        calibration = table.get("calibration", {"data": None})
        if not isinstance(calibration, dict) or list(calibration) != ["data"]:
            raise _Refusal("calibration", "calibration is damaged. Let `halfstep tune` write it.")
        layers = table.get("layer", [])
        if not isinstance(layers, list) or not all(isinstance(each, dict) for each in layers):
            raise _Refusal("layer", "layer is not a list of rules. Start each with [[layer]].")
        rules = []
        for number, layer in enumerate(layers, 1):
            try:
                _check_keys(layer, [each.name for each in fields(Rule)])
                rules.append(Rule(**layer))
            except _Refusal as refusal:
                refusal.rule = number
                raise
        plain = {key: table[key] for key in ("base", "loss_scale", "rounding") if key in table}
        return cls(rules=rules, calibration=calibration["data"], **plain)


def as_policy(spec: StrPath | Policy, **overrides: Any) -> Policy:
    """As `inference_policy`, for a use that has no INT8, with the `overrides` that are not None."""
    policy = inference_policy(spec)
    if policy.uses_int8 and not policy.calibration:
        raise HalfstepError(
            "int8 needs calibration, and is for inference only. Use auto here, and quantise the "
            "trained model with `halfstep tune` or --calibrate."
        )
    if policy.uses_int8:
        policy = policy.without_int8()
        warn(f"INT8 is for inference only, so the policy's INT8 layers run in {policy.base} here.")
    return replace(policy, **{key: value for key, value in overrides.items() if value is not None})


def inference_policy(spec: StrPath | Policy) -> Policy:
    """The policy behind a preset's name or a TOML file."""
    if isinstance(spec, Policy):
        policy = spec
    elif isinstance(spec, os.PathLike) or (isinstance(spec, str) and _names_a_file(spec)):
        policy = read_policy(spec)
    else:
        # str() lets torch.float16 and its like through.
        name = str(spec).removeprefix("torch.")
        policy = Policy(_choose("precision", name, tuple(PRESETS), ", or a .toml policy file"))
    return policy


def read_policy(path: StrPath) -> Policy:
    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")
    # The parser's time and memory grow with the square of a dotted key's depth.
    keys = re.findall(r"^[^=#\n]*", text, re.MULTILINE)
    limits.NESTING.check(max(key.count(".") for key in keys), path, "a key")
    import tomllib

    try:
        with limits.bounded_nesting(path):
            if not (table := tomllib.loads(text)):
                raise _Refusal(None, 'the policy file is empty. Write at least base = "auto".')
            return Policy.from_json(table)
    except (ValueError, OverflowError) as error:
        found = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)", str(error))
        line = int(found[1]) if found and found[1] else text.rstrip().count("\n") + 1
        cause = str(error)[: found.start() if found else None]
        raise HalfstepError(
            f"{place(path, line)}: this is not TOML ({cause}). Write each key once, with text in "
            'straight quotes, as in base = "fp16".'
        ) from None
    except _Refusal as refusal:
        raise HalfstepError(f"{place(path, _line_of(refusal, text))}: {refusal}") from None


class _Refusal(HalfstepError):
    """A bad value, with enough of its position to find its line in a file."""

    def __init__(self, key: str | None, message: str = "") -> None:
        super().__init__(message or key)
        self.key = key
        self.rule = 0


def _line_of(refusal: _Refusal, text: str) -> int | None:
    rule, header = 0, None
    for number, line in enumerate(text.split("\n"), 1):
        here = rule == refusal.rule
        if here and refusal.key and re.match(rf"[\s\[\"']*{re.escape(refusal.key)}(?![\w-])", line):
            return number
        if re.match(r"\s*\[\[", line):
            rule += 1
            header = number if rule == refusal.rule else header
    return header


def spelled(name: str) -> str:
    """A precision's name in its usual spelling."""
    name = name.strip().lower().replace("_", "-").replace("bfloat16", "bf16")
    return name.replace("float16", "fp16").replace("float32", "fp32")


def _names_a_file(spec: str) -> bool:
    path = Path(spec)
    return spelled(spec) not in PRESETS and (
        path.suffix.lower() == ".toml" or len(path.parts) > 1 or os.path.isfile(path)
    )


def _either(choices: Sequence[str]) -> str:
    return f"{', '.join(choices[:-1])} or {choices[-1]}"


def _choose(key: str, value: object, choices: Sequence[str], otherwise: str = "") -> str:
    name = spelled(value) if isinstance(value, str) else None
    if name in choices:
        return str(name)
    problem = "is only a forward_type" if name == "int8" else "is unknown"
    raise _Refusal(key, f"{key} {value!r} {problem}. Use {_either(choices)}{otherwise}.")


def _loss_scale(value: object) -> str | float:
    if isinstance(value, str):
        return _choose("loss_scale", value, ("auto", "dynamic", "off"), ", or a number, unquoted")
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise _Refusal(
            "loss_scale", f'loss_scale is {value!r}. Use a positive number, "dynamic" or "off".'
        )
    return float(value)


def _check_keys(table: Mapping[str, Any], known: Sequence[str]) -> None:
    for key in table:
        if key not in known:
            raise _Refusal(key, f"the key {key!r} means nothing here. Use {_either(known)}.")
