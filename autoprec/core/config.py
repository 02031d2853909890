"""`AutoPrecConfig`: every setting, checked when it is made."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autoprec.core.files import as_typed, read_yaml
from autoprec.errors import AutoPrecError, did_you_mean

CONFIG_VARIABLE = "AUTOPREC_CONFIG"
DEFAULT_TOLERANCE = 0.05

_LONGEST_WARMUP = 3
_FORMATS = {
    "fp16": "fp16",
    "float16": "fp16",
    "half": "fp16",
    "bf16": "bf16",
    "bfloat16": "bf16",
    "fp32": "fp32",
    "float32": "fp32",
}
_STORAGES = {"auto": "auto", "fp32": "fp32", "float32": "fp32"}
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def format_name(value: object, key: str) -> str:
    """`fp16`, `bf16` or `fp32`, from any usual spelling or a `torch.dtype`."""
    word = _word(value).removeprefix("torch.")
    if word not in _FORMATS:
        raise AutoPrecError(f"{key} is {value!r}; use fp16, bf16 or fp32.{did_you_mean(word, _FORMATS)}")
    return _FORMATS[word]


@dataclasses.dataclass(frozen=True)
class AutoPrecConfig:
    """Settings of a run. docs/configuration.md describes each field."""

    dtype: str = "auto"
    allow_bf16: bool | str = "auto"
    warmup_steps: int | str = "auto"
    headroom: float = 4.0
    tolerance: float | str | None = "auto"
    overrides: Mapping[str, str] = dataclasses.field(default_factory=dict)
    plan: Any = None
    on_bad_batch: str = "skip"
    max_consecutive_skips: int | str = "auto"
    verify_every: int | str | None = "auto"
    storage: str = "auto"
    fuse: bool = True
    compile_update: bool | str = "auto"
    compile: bool | str = "auto"

    def __post_init__(self) -> None:
        checked = {
            "dtype": "auto" if _word(self.dtype) == "auto" else format_name(self.dtype, "dtype"),
            "allow_bf16": _choice(self.allow_bf16, "allow_bf16", {"auto": "auto", **_TRUTHS}),
            "warmup_steps": _auto_or_whole(self.warmup_steps, "warmup_steps", least=0),
            "headroom": _headroom(self.headroom),
            "tolerance": _tolerance(self.tolerance),
            "overrides": _overrides(self.overrides),
            "on_bad_batch": _choice(self.on_bad_batch, "on_bad_batch", {"skip": "skip", "raise": "raise"}),
            "max_consecutive_skips": _auto_or_whole(self.max_consecutive_skips, "max_consecutive_skips", least=1),
            "verify_every": _verify_every(self.verify_every),
            "fuse": _choice(self.fuse, "fuse", _TRUTHS),
            "compile_update": _choice(self.compile_update, "compile_update", {"auto": "auto", **_TRUTHS}),
            "compile": _choice(self.compile, "compile", {"auto": "auto", **_TRUTHS}),
            "storage": _choice(_word(self.storage).removeprefix("torch."), "storage", _STORAGES),
        }
        if not (self.plan is None or isinstance(self.plan, str | os.PathLike) or hasattr(self.plan, "entries")):
            raise AutoPrecError(f"plan is {self.plan!r}; give a Plan or the path of a saved one.")
        for key, value in checked.items():
            object.__setattr__(self, key, value)

    @property
    def demands_tolerance(self) -> bool:
        """Whether the user has set it, so that it is to be met at any price."""
        return isinstance(self.tolerance, float)

    @property
    def target_error(self) -> float | None:
        """`tolerance` as a number. None if nothing is held against fp32."""
        return DEFAULT_TOLERANCE if isinstance(self.tolerance, str) else self.tolerance

    @property
    def most_warmup_steps(self) -> int:
        """The steps of a warm-up that does not end early."""
        return self.warmup_steps if isinstance(self.warmup_steps, int) else _LONGEST_WARMUP


ConfigSource = AutoPrecConfig | Mapping[str, Any] | str | os.PathLike[str] | None


def load_config(source: ConfigSource) -> AutoPrecConfig:
    """A config from a config, a dict, the path of a YAML file, or None for the defaults."""
    if source is None:
        return AutoPrecConfig()
    if isinstance(source, AutoPrecConfig):
        return source
    if isinstance(source, str | os.PathLike):
        return _from_file(Path(source).expanduser())
    if not isinstance(source, Mapping):
        raise AutoPrecError(f"autoprec settings must be an AutoPrecConfig, a dict or a YAML path, not {source!r}.")
    known = [field.name for field in dataclasses.fields(AutoPrecConfig)]
    for key in source:
        if key not in known:
            hint = did_you_mean(str(key).lower(), known) or f" The settings are {', '.join(known)}."
            raise AutoPrecError(f"unknown autoprec setting {key!r}.{hint}")
    return AutoPrecConfig(**source)


def config_from_environment() -> AutoPrecConfig:
    """The config in the file that AUTOPREC_CONFIG names, or the defaults."""
    return load_config(os.environ.get(CONFIG_VARIABLE) or None)


def _from_file(path: Path) -> AutoPrecConfig:
    settings = read_yaml(path, "config file")
    if isinstance(settings.get("autoprec"), dict):
        settings = settings["autoprec"]
    if isinstance(settings.get("plan"), str | int | float):
        settings["plan"] = path.parent / Path(as_typed(settings["plan"])).expanduser()
    try:
        return load_config(settings)
    except AutoPrecError as error:
        raise AutoPrecError(f"{path}: {error}") from None


def _word(value: object) -> str:
    return str(value).strip().lower()


def _choice(value: object, key: str, meanings: Mapping[str, Any]) -> Any:
    if _word(value) not in meanings:
        options = " or ".join(dict.fromkeys(_word(meaning) for meaning in meanings.values()))
        raise AutoPrecError(f"{key} is {value!r}; use {options}.")
    return meanings[_word(value)]


def _number(value: Any) -> float:
    """NaN for anything that is not a number. Text counts, because a YAML file gives `1e-2` as text."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _auto_or_whole(value: object, key: str, least: int) -> int | str:
    if _word(value) == "auto":
        return "auto"
    number = _number(value)
    if not (number >= least and number.is_integer()):
        raise AutoPrecError(f"{key} is {value!r}; use auto, or a whole number of {least} or more.")
    return int(number)


def _headroom(value: object) -> float:
    if not 1 <= _number(value) <= 1024:
        raise AutoPrecError(f"headroom is {value!r}; use a number from 1 to 1024, such as 4.")
    return _number(value)


def _tolerance(value: object) -> float | str | None:
    if _word(value) in ("auto", "none", "null"):
        return "auto" if _word(value) == "auto" else None
    if not 0 < _number(value) < math.inf:
        raise AutoPrecError(f"tolerance is {value!r}; use auto, a fraction above 0, such as 0.05 for 5%, or None.")
    return _number(value)


def _verify_every(value: object) -> int | str | None:
    if _word(value) in ("auto", "none", "null"):
        return "auto" if _word(value) == "auto" else None
    if not (_number(value) >= 1 and _number(value).is_integer()):
        raise AutoPrecError(f"verify_every is {value!r}; use auto, a number of steps, or None for warm-up only.")
    return int(_number(value))


def _overrides(value: object) -> dict[str, str]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise AutoPrecError(f"overrides is {value!r}; map module-name globs to formats, as in {{'*.wo': 'fp32'}}.")
    return {as_typed(glob): format_name(name, f"the override for {glob!r}") for glob, name in value.items()}
