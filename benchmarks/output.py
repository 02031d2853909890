"""What the benchmarks print and save."""

from __future__ import annotations

import json
import logging
import math
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers as tf


def start(folder: Path | None = None) -> str:
    """Quiets the libraries, makes the folder for results, and returns the device to run on."""
    logging.getLogger("autoprec").setLevel(logging.WARNING)
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    return "cuda" if torch.cuda.is_available() else "cpu"


def machine(device: str) -> str:
    versions = f"torch {torch.__version__}, transformers {tf.__version__}"
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}; {versions}"
    threads = torch.get_num_threads()
    return f"{platform.machine()} CPU, {threads} thread{'s' * (threads > 1)}; {versions}"


def save(results: dict[str, Any], tables: str, stem: Path) -> None:
    # JSON has no infinity and no NaN.
    plain = json.loads(json.dumps(results), parse_constant=str)
    stem.with_suffix(".json").write_text(json.dumps(plain, indent=1))
    stem.with_suffix(".md").write_text(tables)


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]], words: int = 1) -> str:
    """A table whose first `words` columns are text, and the others numbers."""
    rule = "|---" * words + "|--:" * (len(header) - words) + "|"
    head, *body = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    return "\n".join([head, rule, *body]) + "\n"


def percent(fraction: float) -> str:
    return f"{fraction:,.{int(fraction < 0.1)}%}" if math.isfinite(fraction) else "NaN"
