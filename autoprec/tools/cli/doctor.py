"""`autoprec doctor MODEL [--data FILE] [--json]`."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from pathlib import Path

from autoprec.core.console import note
from autoprec.errors import AutoPrecError
from autoprec.tools.cli.report import check_page_path, write_page
from autoprec.tools.recipe.hub_kernels import forbid_hub_kernels
from autoprec.tools.reporting.findings import Diagnosis
from autoprec.tools.reporting.page import diagnosis_page
from autoprec.tools.reporting.terminal import diagnosis_text

SUMMARY = "tell whether a model trains and runs in 16 bits, and what fixes it"


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    forbid_hub_kernels()
    check_page_path(options.html)
    folder = options.save_plans and Path(options.save_plans).expanduser()
    if folder and folder.is_file():
        raise AutoPrecError(f"{folder} is a file. --save-plans takes a folder, for fp16.json and bf16.json.")

    # Some models and libraries print, and stdout is for the result alone.
    with contextlib.redirect_stdout(sys.stderr):
        diagnosis = _diagnose(options.model, options.data, options.learning_rate)
    print(json.dumps(diagnosis.to_dict(), indent=1) if options.json else diagnosis_text(diagnosis), flush=True)

    for finding in diagnosis.findings:
        if folder and finding.plan is not None:
            path = folder / f"{finding.dtype}.json"
            finding.plan.save(path)
            note(f"saved the {finding.dtype} plan. To start a run from it, set plan to {path}")
    if options.html:
        write_page(options.html, diagnosis_page(diagnosis))
    return 0


def _diagnose(name: str, data: str | None, learning_rate: float) -> Diagnosis:
    from autoprec.tools.inspection.sample import UserData
    from autoprec.tools.inspection.text import BUILT_IN

    # Before the imports that take seconds, so that a mistake in the data shows at once.
    rows = None if data is None else UserData(data, len(BUILT_IN))

    from autoprec.tools.doctor.diagnosis import diagnose

    return diagnose(name, rows, learning_rate)


def _rate(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 1e-12 <= float(text) <= 10:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a learning rate. Give a number from 1e-12 to 10, such as 2e-5.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="autoprec doctor",
        description=SUMMARY,
        epilog="example: autoprec doctor google/flan-t5-small --html doctor.html",
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL", help="a Hub name, or the folder of a model, an adapter or a run")
    parser.add_argument("--data", metavar="FILE", help="measure on its first rows, images or recordings")
    parser.add_argument(
        "--learning-rate", "--lr", type=_rate, default=1e-5, metavar="RATE", help="for bf16 weights (default: 1e-5)"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--save-plans", metavar="DIR", help="write the plans there, as fp16.json and bf16.json")
    parser.add_argument("--html", metavar="FILE", help="also write the result as one page, with charts")
    return parser
