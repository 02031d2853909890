"""`autoprec export MODEL --out DIR [--data FILE]`."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from pathlib import Path

from autoprec.tools.recipe.hub_kernels import forbid_hub_kernels
from autoprec.tools.reporting.wording import printable

SUMMARY = "write a copy of a model that is right in plain fp16, without autoprec"

_ROWS = 48
_SECONDS = 60


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    forbid_hub_kernels()

    from autoprec.tools.export.folder import check_folder
    from autoprec.tools.inspection.sample import UserData

    # Before the imports that take seconds, so that a mistake shows at once.
    out = Path(options.out).expanduser()
    check_folder(out, options.overwrite, [os.path.expanduser(options.model)])
    # Some models and libraries print, and stdout is for the result alone.
    with contextlib.redirect_stdout(sys.stderr):
        data = None if options.data is None else UserData(options.data, _ROWS)

        from autoprec.tools.export.job import run_export

        summary = run_export(options.model, out, data, options.overwrite, options.seconds)
    print(*map(printable, summary.split("\n")), sep="\n", flush=True)
    return 0


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, such as 300")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="autoprec export",
        description=SUMMARY,
        epilog="example: autoprec export google/flan-t5-small --out flan-t5-small-fp16",
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL", help="a Hub name, or the folder of a model, an adapter or a run")
    parser.add_argument("--out", metavar="DIR", required=True, help="the folder to write")
    parser.add_argument("--data", metavar="FILE", help=f"also measure on its first {_ROWS} rows")
    parser.add_argument(
        "--seconds",
        type=_seconds,
        default=_SECONDS,
        metavar="N",
        help=f"the time for trying tokens in first place, or inf for all of them (default: {_SECONDS})",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is already in DIR")
    return parser
