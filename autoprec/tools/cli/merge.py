"""`autoprec merge ADAPTER --out DIR`."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from pathlib import Path

from autoprec.tools.recipe.hub_kernels import forbid_hub_kernels
from autoprec.tools.reporting.wording import printable

SUMMARY = "merge a LoRA adapter into its base model, without losing it to rounding"


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    forbid_hub_kernels()

    from autoprec.tools.export.folder import check_folder

    # Before the imports that take seconds, so that a mistake shows at once.
    out = Path(options.out).expanduser()
    check_folder(out, options.overwrite, [os.path.expanduser(options.adapter)])
    # Some models and libraries print, and stdout is for the result alone.
    with contextlib.redirect_stdout(sys.stderr):
        from autoprec.tools.merge import run_merge

        summary = run_merge(options.adapter, out, options.overwrite, options.trained_over, options.dtype)
    print(*map(printable, summary.split("\n")), sep="\n", flush=True)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="autoprec merge", description=SUMMARY, allow_abbrev=False)
    parser.add_argument("adapter", metavar="ADAPTER", help="a Hub name, or the folder of an adapter or a run")
    parser.add_argument("--out", metavar="DIR", required=True, help="the folder to write")
    parser.add_argument(
        "--trained-over",
        choices=("unquantized", "nf4", "nf4-double", "fp4", "fp4-double", "int8"),
        help="how the base was quantized in training, which PEFT does not record; -double is double quantization",
    )
    parser.add_argument("--dtype", choices=("bf16", "fp16", "fp32"), help="of the result (default: the base's own)")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is already in DIR")
    return parser
