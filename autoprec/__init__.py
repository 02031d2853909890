"""Mixed-precision fine-tuning with fp32's gradients at fp16's speed."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from autoprec._compat.pickles import register_old_modules

if TYPE_CHECKING:
    from autoprec.core.config import AutoPrecConfig
    from autoprec.core.plan.plan import Plan
    from autoprec.core.plan.policy import Policy
    from autoprec.errors import AutoPrecError
    from autoprec.frontends.accelerate.accelerator import AutoPrecAccelerator, AutoPrecPlugin
    from autoprec.frontends.launch.activation import disable, enable
    from autoprec.frontends.lightning import AutoPrecPrecision
    from autoprec.frontends.protect.protection import protect
    from autoprec.frontends.pytorch import AutoPrec
    from autoprec.frontends.transformers.trainer import AutoPrecSeq2SeqTrainer, AutoPrecTrainer, with_autoprec
    from autoprec.tools.reporting.notebook import report

__version__ = "0.3.0"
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
    "report",
    "with_autoprec",
]

# Names load on first use, so that `autoprec --help` does not wait for torch.
_HOMES = {
    "AutoPrec": "frontends.pytorch",
    "AutoPrecAccelerator": "frontends.accelerate.accelerator",
    "AutoPrecConfig": "core.config",
    "AutoPrecError": "errors",
    "AutoPrecPlugin": "frontends.accelerate.accelerator",
    "AutoPrecPrecision": "frontends.lightning",
    "AutoPrecSeq2SeqTrainer": "frontends.transformers.trainer",
    "AutoPrecTrainer": "frontends.transformers.trainer",
    "Plan": "core.plan.plan",
    "Policy": "core.plan.policy",
    "protect": "frontends.protect.protection",
    "report": "tools.reporting.notebook",
    "disable": "frontends.launch.activation",
    "enable": "frontends.launch.activation",
    "with_autoprec": "frontends.transformers.trainer",
}

register_old_modules()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autoprec' has no attribute {name!r}")
    return getattr(importlib.import_module(f"autoprec.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
