"""`autoprec run SCRIPT [args ...]`."""

from __future__ import annotations

import argparse
from pathlib import Path

from autoprec.errors import AutoPrecError

SUMMARY = "run an unchanged Trainer, TRL or accelerate script under autoprec"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="autoprec run",
        usage="%(prog)s [-h] SCRIPT [args ...]",
        description=SUMMARY,
        epilog="Everything after SCRIPT goes to the script. AUTOPREC_CONFIG may name a file of settings.",
    )
    parser.add_argument("script", metavar="SCRIPT", help="a Python file")
    script = parser.parse_args(argv[:1]).script
    if not Path(script).exists():
        raise AutoPrecError(f"the script {script} does not exist. Check the path.")

    from autoprec.integrations.launcher import run_script

    run_script(script, argv[1:])
    return 0
