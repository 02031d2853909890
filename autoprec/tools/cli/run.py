"""`autoprec run (SCRIPT | -m MODULE | COMMAND) [args ...]`."""

from __future__ import annotations

import argparse

SUMMARY = "run an unchanged training script or command under autoprec"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="autoprec run",
        usage="%(prog)s [-h] (SCRIPT | -m MODULE | COMMAND) [args ...]",
        description=SUMMARY,
        epilog="All further words go to what is run. autoprec reaches the Python processes that it starts too. "
        "AUTOPREC_CONFIG may name a file of settings.",
    )
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("target", nargs="?", metavar="SCRIPT | COMMAND", help="a Python file, or such as: trl sft")
    what.add_argument("-m", dest="module", metavar="MODULE", help="a module, as for python -m")
    own = 2 if argv[:1] in (["-m"], ["--"]) else 1
    options = parser.parse_args(argv[:own])

    from autoprec.frontends.launch import launcher

    if options.module is not None:
        return launcher.run_module(options.module, argv[own:])
    return launcher.run(options.target, argv[own:])
