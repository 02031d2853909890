"""Mixed-precision fine-tuning with fp32's gradients at fp16's speed."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autoprec.config import AutoPrecConfig
    from autoprec.engine import AutoPrec
    from autoprec.errors import AutoPrecError
    from autoprec.integrations.accelerate import AutoPrecAccelerator, AutoPrecPlugin
    from autoprec.integrations.activation import disable, enable
    from autoprec.integrations.lightning import AutoPrecPrecision
    from autoprec.integrations.protection import protect
    from autoprec.integrations.trainer import AutoPrecSeq2SeqTrainer, AutoPrecTrainer, with_autoprec
    from autoprec.planning.plan import Plan
    from autoprec.planning.policy import Policy

__all__ = [
    "AutoPrec",
    "AutoPrecAccelerator",
    "AutoPrecConfig",
    "AutoPrecError",
    "AutoPrecPlugin",
    "AutoPrecPrecision",
    "AutoPrecSeq2SeqTrainer",
    "AutoPrecTrainer",
    "Plan",
    "Policy",
    "disable",
    "enable",
    "protect",
    "with_autoprec",
]

# Names load on first use, so that `autoprec --help` does not wait for torch.
_HOMES = {
    "AutoPrec": "engine",
    "AutoPrecAccelerator": "integrations.accelerate",
    "AutoPrecConfig": "config",
    "AutoPrecError": "errors",
    "AutoPrecPlugin": "integrations.accelerate",
    "AutoPrecPrecision": "integrations.lightning",
    "AutoPrecSeq2SeqTrainer": "integrations.trainer",
    "AutoPrecTrainer": "integrations.trainer",
    "Plan": "planning.plan",
    "Policy": "planning.policy",
    "protect": "integrations.protection",
    "disable": "integrations.activation",
    "enable": "integrations.activation",
    "with_autoprec": "integrations.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autoprec' has no attribute {name!r}")
    return getattr(importlib.import_module(f"autoprec.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
