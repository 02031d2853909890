"""The keys of a recipe and their types. docs/recipes.md describes each."""

from __future__ import annotations

import dataclasses
from typing import Any

from omegaconf import MISSING

ROLES = ("input", "target", "chosen", "rejected")


@dataclasses.dataclass
class ModelSection:
    name: str = MISSING
    revision: str | None = None
    dtype: str = "auto"
    attn_implementation: str | None = None
    trust_remote_code: bool = False
    use_kernels: bool = False

    def asks_for_kernels(self) -> bool:
        """An attention of the form `owner/name` is a kernel on the Hub."""
        return self.use_kernels or "/" in (self.attn_implementation or "")


@dataclasses.dataclass
class DataSection:
    path: str | list[Any] = MISSING
    subset: str | None = None
    split: str | None = None
    eval_path: str | list[Any] | None = None
    eval_size: float | None = None
    input_column: str | None = None
    target_column: str | None = None
    chosen_column: str | None = None
    rejected_column: str | None = None
    template: str = "{input}"
    chat: bool | None = None
    chat_template: str | None = None
    max_length: int = 512
    max_target_length: int = 128

    @property
    def name(self) -> str:
        return ", ".join(str(part.path) for part in self.parts(self.path))

    def parts(self, paths: str | list[Any] | None) -> list[DataSection]:
        """A section for each dataset in `path` or `eval_path`. An entry's own keys replace this section's."""
        entries = [{"path": paths}] if isinstance(paths, str) else paths or []
        return [dataclasses.replace(self, **entry) for entry in entries]

    def named_columns(self) -> dict[str, str]:
        """The columns that the recipe names, by role."""
        names = {role: getattr(self, f"{role}_column") for role in ROLES}
        return {role: name for role, name in names.items() if name}


@dataclasses.dataclass
class QuantizationSection:
    bits: int = 4
    type: str = "nf4"
    double_quant: bool = True


@dataclasses.dataclass
class Recipe:
    task: str = MISSING
    model: ModelSection = dataclasses.field(default_factory=ModelSection)
    data: DataSection = dataclasses.field(default_factory=DataSection)
    # These three take the fields of a class that is defined elsewhere, and are checked against it.
    training: dict[str, Any] = dataclasses.field(default_factory=dict)
    peft: dict[str, Any] | None = None
    autoprec: dict[str, Any] = dataclasses.field(default_factory=dict)
    quantization: QuantizationSection | None = None
    reward_funcs: list[str] = dataclasses.field(default_factory=list)
    merge: bool = False


def is_jinja(text: str) -> bool:
    """Whether `data.chat_template` is the template itself, and not the name of one."""
    return "{%" in text or "{{" in text
