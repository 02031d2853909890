"""`autoprec run`: a script, a module or a command, run as a shell would run it, with autoprec enabled."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import runpy
import shutil
import signal
import subprocess
import sys
import types
import zipfile
from collections.abc import Iterator
from pathlib import Path

from autoprec.errors import AutoPrecError
from autoprec.frontends.launch import activation


def run(target: str, args: list[str]) -> int:
    """Run a Python file in this process, and anything else in its place."""
    path, program = Path(target), shutil.which(target)
    if path.suffix == ".py" and path.is_file():
        return _run_script(path, [target, *args])
    if program is not None:
        return _run_command(program, [target, *args])
    if _is_python(path):
        return _run_script(path, [target, *args])
    if path.is_dir():
        raise AutoPrecError(f"{target} is a folder without a __main__.py. Name the script in it.")
    if path.exists():
        fix = "Call autoprec.enable() in its first cell" if path.suffix == ".ipynb" else _how_to_start(target)
        raise AutoPrecError(f"{target} is neither a Python file nor a command. {fix}.")
    if path.suffix or len(path.parts) > 1:
        raise AutoPrecError(f"the script {target} does not exist. Check the path.")
    raise AutoPrecError(f"there is no script or command {target!r}. For a module, write: autoprec run -m {target}")


def run_module(name: str, args: list[str]) -> int:
    """As `python -m name args`."""
    with _as_main(["-m", *args], Path.cwd()):
        if not _is_module(name):
            raise AutoPrecError(f"there is no module {name!r} for {sys.executable}. Check its name, or install it.")
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    return 0


def _run_script(path: Path, words: list[str]) -> int:
    with _as_main(words, path.resolve().parent):
        if path.is_dir() or path.suffix == ".pyc" or zipfile.is_zipfile(path):
            runpy.run_path(words[0], run_name="__main__")
        else:
            _run_source(path.absolute())
    return 0


def _run_source(path: Path) -> None:
    """runpy would leave `__file__` relative, unlike Python, and so wrong once the script changes its working folder."""
    script, before = types.ModuleType("__main__"), sys.modules["__main__"]
    script.__file__, sys.modules["__main__"] = str(path), script
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(script))
    finally:
        sys.modules["__main__"] = before


def _run_command(program: str, words: list[str]) -> int:
    activation.reach_children()
    try:
        if os.name == "nt":
            # Windows cannot replace a process. Its console sends Ctrl-C to the command too.
            signal.signal(signal.SIGINT, lambda *args: None)
            return subprocess.call([program, *words[1:]])
        # Python ignores these, and the command would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        # The command becomes this process, so signals and the exit status are its own.
        os.execv(program, words)
    except OSError as error:
        raise AutoPrecError(f"cannot start {words[0]}: {error.strerror}. {_how_to_start(words[0])}.") from None
    finally:
        activation.disable()


@contextlib.contextmanager
def _as_main(words: list[str], folder: Path) -> Iterator[None]:
    activation.enable()
    sys.argv = words
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        activation.disable()


def _is_module(name: str) -> bool:
    package = name.rpartition(".")[0]
    if package and not (_is_module(package) and hasattr(importlib.import_module(package), "__path__")):
        return False
    return name.strip(".") == name and importlib.util.find_spec(name or "?") is not None


def _is_python(path: Path) -> bool:
    if not path.is_file():
        return (path / "__main__.py").is_file()
    with path.open("rb") as file:
        first = file.readline(200)
    if first.startswith(b"#!"):
        return b"python" in first
    return path.suffix in ("", ".pyc", ".pyw") or zipfile.is_zipfile(path)


def _how_to_start(target: str) -> str:
    return f"Name the program that runs it, as in: autoprec run bash {target}"
