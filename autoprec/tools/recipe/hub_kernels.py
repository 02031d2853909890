"""Keeps the commands from downloading and running kernels from the Hub that nobody asked for."""

from __future__ import annotations

import logging
import sys


def forbid_hub_kernels() -> None:
    """Make the `kernels` package look absent to this process. Call it before transformers is imported.

    `use_kernels=False` covers only a model's layers. bitsandbytes fetches a kernel when it is imported, some models do
    when they are built, and TRL may load a model itself. All go through this package, and all work without it.
    """
    # A program that has imported transformers may rely on the package already.
    if "transformers" not in sys.modules:
        sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]
        # It would advise installing the package.
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
