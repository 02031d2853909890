"""`autoprec report RUN_DIR [--html FILE]`."""

from __future__ import annotations

import argparse
from pathlib import Path

from autoprec.core.console import note
from autoprec.core.files import write_atomically
from autoprec.errors import AutoPrecError
from autoprec.tools.reporting.history import read_run
from autoprec.tools.reporting.page import run_page
from autoprec.tools.reporting.terminal import run_text

SUMMARY = "show a run's plan, ranges, loss and events"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="autoprec report", description=SUMMARY, allow_abbrev=False)
    parser.add_argument("run", metavar="RUN_DIR", help="a run's output folder, or a saved plan")
    parser.add_argument("--html", metavar="FILE", help="also write the report as one page, with charts")
    options = parser.parse_args(argv)
    check_page_path(options.html)
    run = read_run(Path(options.run).expanduser())
    try:
        print(run_text(run), flush=True)
    finally:
        # Also if the output's reader has gone, as `head` does.
        if options.html:
            write_page(options.html, run_page(run))
    return 0


def check_page_path(path: str | None) -> None:
    if path and Path(path).expanduser().is_dir():
        raise AutoPrecError(f"{path} is a folder. --html takes a file, such as {Path(path, 'report.html')}.")


def write_page(path: str, page: str) -> None:
    write_atomically(path, page)
    note(f"wrote {path}")
