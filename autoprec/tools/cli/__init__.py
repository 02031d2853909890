"""The `autoprec` command.

Each subcommand is a module with `SUMMARY` and `main(argv) -> int`. It imports torch only inside `main`,
so that `--help` and mistakes in the arguments are answered at once.
"""

from __future__ import annotations

import argparse
import contextlib
import errno
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import metadata

import autoprec
from autoprec.errors import AutoPrecError, did_you_mean
from autoprec.tools.cli import doctor, export, merge, report, run, train

COMMANDS = {"train": train, "run": run, "doctor": doctor, "export": export, "merge": merge, "report": report}

# Libraries written in Rust or C++ pass on only the system's words, and torch.save not even those.
_NO_ROOM = (
    *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)),
    "Not enough disk space",
    "PytorchStreamWriter failed writing",
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or words[0] not in COMMANDS:
        parser = _parser()
        if words and not words[0].startswith("-"):
            parser.error(f"unknown command {words[0]!r}.{did_you_mean(words[0], COMMANDS)}")
        parser.parse_args(words[:1])
        parser.print_help(sys.stderr)
        return 2
    if words[0] != "run" and isinstance(sys.stdout, io.TextIOWrapper):
        # As stderr does. On Windows, output that is redirected has a code page, which may lack a name's letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Each command parses its own words: argparse's subparsers would take a script's options for theirs.
        return COMMANDS[words[0]].main(words[1:])
    except Exception as error:
        # Other commands have pipes of their own, to workers and servers, whose errors must show.
        if words[0] == "report" and isinstance(error, BrokenPipeError):
            # The reader has had enough, as `head` does. A shell gives this status to a program that SIGPIPE ends.
            _drop_unwritten_output()
            return 141
        # The exceptions of a user's script are its own.
        no_room = words[0] != "run" and _is_full_disk(error)
        if not (no_room or isinstance(error, AutoPrecError)):
            raise
        print(f"autoprec: error: {_full_disk_message(error) if no_room else error}", file=sys.stderr)
        _drop_unwritten_output()
        return 1
    except KeyboardInterrupt:
        print("\nautoprec: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT


def _is_full_disk(error: BaseException | None) -> bool:
    return error is not None and (
        any(words in str(error) for words in _NO_ROOM) or _is_full_disk(error.__cause__ or error.__context__)
    )


def _full_disk_message(error: Exception) -> str:
    # Further lines hold advice for other causes.
    what = str(error).partition("\n")[0]
    return f"the disk is full, or a quota is used up: {what}\nFree some space, or write to another disk."


def _drop_unwritten_output() -> None:
    """Python would try again at exit, and print a traceback."""
    try:
        sys.stdout.flush()
    except OSError:
        with contextlib.suppress(OSError):
            sys.stdout.close()


def _parser() -> argparse.ArgumentParser:
    commands = "\n".join(f"  {name:<8}{command.SUMMARY}" for name, command in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="autoprec",
        usage="%(prog)s [-h] [--version] COMMAND ...",
        description=f"{autoprec.__doc__}\n\ncommands:\n{commands}",
        epilog="Start with: autoprec train quickstart\nFor a command's options: autoprec COMMAND --help",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"autoprec {_version()}")
    return parser


def _version() -> str:
    try:
        return metadata.version("autoprec")
    except metadata.PackageNotFoundError:
        return "(not installed)"
