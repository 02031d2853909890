"""Tells whether a checkpoint's folder is whole, and picks the one to resume from, for every front end.

A checkpoint is whole when each file that was written is there and complete. Saving ends by listing the files. Without
that list, the front end says which files to expect. Checking reads only headers, never the tensors.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from autoprec.core.files import read_json, write_atomically
from autoprec.core.plan.plan import PLAN_FILE
from autoprec.errors import AutoPrecError, name_some
from autoprec.persistence.state import STATE_FILE

LIST_FILE = "autoprec_files.json"
LIST_VERSION = 1

# What Trainer, accelerate, PEFT and autoprec write. A user's own files are checked only against the list.
_KNOWN = re.compile(
    r"(.*/)?(adapter_|pytorch_)?model[-\w]*\.(safetensors|bin)(\.index\.json)?|.*/(\.metadata|\w+\.distcp)"
    r"|(optimizer|scheduler|scaler|sampler|dl_state_dict|rng_state|random_states|custom_checkpoint)\w*\.(pth?|bin|pkl)"
    r"|(.*/)?((adapter_|generation_)?config|autoprec_plan)\.json|(trainer_state|tokenizer\w*|autoprec_state)\.json"
    r"|training_args\.bin"
)
_WEIGHTS = re.compile(r"(adapter_|pytorch_)?model\.(safetensors|bin)(\.index\.json)?")
_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".pkl")
_RANDOM_STATE = re.compile(r"(rng_state|random_states)\w*\.\w+")
_OPTIMIZER_STATE = re.compile(r"(optimizer|scheduler)\w*[./].*")
# Resuming reads none of these, or autoprec makes them anew.
_SPARE = re.compile(
    r"(.*/)?(README\.md|adapter_config\.json|autoprec_.*)|training_args\.bin|scaler\.pt"
    r"|(?!config\.json|trainer_state\.json|.*\.index\.json)[^/]*\.(json|txt|jinja|model)"
)
_MISSING = "is missing"
_CUT_SHORT = "is cut short or damaged"


class CheckpointError(AutoPrecError, ValueError):
    """Stock raises a ValueError where there is nothing to resume from, and scripts catch it to start afresh."""


@dataclasses.dataclass(frozen=True)
class Fault:
    """What is wrong with one file of a checkpoint."""

    file: str
    problem: str
    fatal: bool
    """False if the run can still go on from the checkpoint."""

    def __str__(self) -> str:
        return f"{self.file} {self.problem}"


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    """One front end's checkpoints."""

    prefix: str
    """What stands before the number in a folder's name."""
    expected: Callable[[Path], Iterable[str]]
    """The files that a checkpoint with no list should hold."""
    warn: Callable[[str], None]
    fsdp: bool = False
    """Whether the run loads FSDP's folders. Their index is a pickle, which no other run should open."""
    gather: Callable[[list[Any]], list[Any]] = list
    """Joins the lists of all processes, where each node has its own copy of the folders."""

    def last_whole(self, run: Path) -> Path:
        """The newest whole checkpoint in `run`, or failing that the newest that the run can go on from."""
        damaged: dict[Path, list[Fault]] = {}
        for folder in self.newest_first(run):
            if not (faults := self.faults(folder)):
                chosen = folder
                break
            damaged[folder] = faults
        else:
            usable = [folder for folder, faults in damaged.items() if not any(fault.fatal for fault in faults)]
            if not usable:
                found = name_some([f"in {folder.name}, {_describe(faults)}" for folder, faults in damaged.items()])
                advice = f": {found}. Restore those files, or start" if damaged else ". Start"
                raise CheckpointError(f"there is no whole checkpoint in {run} to resume from{advice} without resuming.")
            chosen = usable[0]
        for folder, faults in damaged.items():
            if folder == chosen:
                self._warn_usable(folder, faults)
                break
            self.warn(f"passing over {folder}, which is not whole: {_describe(faults)}. Resuming from {chosen.name}.")
        return chosen

    def check_named(self, folder: Path) -> None:
        """Refuse a checkpoint that the user chose and that cannot be resumed. Another is never taken in its place."""
        faults = self._own_faults(folder)
        if any(fault.fatal for fault in faults):
            others = (other for other in self._numbered(folder.parent) if not self._own_faults(other))
            other = next(others, None)
            advice = f"resume from the last whole one, {other}" if other else "start without resuming"
            raise CheckpointError(f"{folder} is not a whole checkpoint: {_describe(faults)}. Restore it, or {advice}.")
        if faults:
            self._warn_usable(folder, faults)

    def newest_first(self, run: Path) -> list[Path]:
        names = set(self.gather([folder.name for folder in self._numbered(run)]))
        return sorted((run / name for name in names), key=self._number, reverse=True)

    def faults(self, folder: Path) -> list[Fault]:
        return list(dict.fromkeys(self.gather(self._own_faults(folder))))

    def _numbered(self, run: Path) -> list[Path]:
        found = [path for path in run.glob(f"{self.prefix}*") if path.name.removeprefix(self.prefix).isdecimal()]
        return sorted(filter(Path.is_dir, found), key=self._number, reverse=True)

    def _number(self, folder: Path) -> int:
        return int(folder.name.removeprefix(self.prefix))

    def _warn_usable(self, folder: Path, faults: list[Fault]) -> None:
        lost = any(_RANDOM_STATE.match(fault.file) or _OPTIMIZER_STATE.match(fault.file) for fault in faults)
        effect = "with that state made anew, so the run will differ from an unbroken one" if lost else "all the same"
        self.warn(f"in {folder}, {_describe(faults)}. Resuming from it {effect}.")

    def _own_faults(self, folder: Path) -> list[Fault]:
        try:
            sizes = _read_list(folder)
        except AutoPrecError:
            return [*self._check(folder, None), Fault(LIST_FILE, _CUT_SHORT, fatal=False)]
        if sizes == {}:
            return [Fault(LIST_FILE, "shows that the saving never ended", fatal=True)]
        return self._check(folder, sizes)

    def _check(self, folder: Path, sizes: dict[str, int] | None) -> list[Fault]:
        present = _files(folder)
        # Weights that were converted to another format take the place of those on the list.
        if sizes and any(_WEIGHTS.fullmatch(name) and name not in sizes for name in present):
            sizes = None
        if sizes is None:
            known = [name for name in present if _KNOWN.fullmatch(name)]
            sizes = dict.fromkeys([*self.expected(folder), *known, *_companions(folder, known)], 0)
            sizes |= _fsdp_sizes(folder, known) if self.fsdp else {}
        problems = {name: problem for name, size in sizes.items() if (problem := _problem(folder, name, size))}
        # With all training state gone, this is a save of the model alone, or was trimmed to one. Trainer takes those.
        model_only = "trainer_state.json" in present and not any(map(_OPTIMIZER_STATE.fullmatch, present))
        faults = []
        for name, problem in problems.items():
            optional = _RANDOM_STATE.fullmatch(name) or (model_only and _OPTIMIZER_STATE.fullmatch(name))
            faults.append(Fault(name, problem, not (_SPARE.fullmatch(name) or (optional and problem == _MISSING))))
        return faults


@contextlib.contextmanager
def listing_files(folder: Path, *, mark_unfinished: bool, also: Sequence[str] = ()) -> Iterator[None]:
    """Lists the files that the block writes in `folder`, and `also` those that other processes are writing."""
    (folder / LIST_FILE).unlink(missing_ok=True)
    before = _files(folder)
    if mark_unfinished:
        mark_as_unfinished(folder)
    yield
    # Trainer's limit on checkpoints may have removed this one already.
    if folder.is_dir():
        now = _files(folder)
        # A coarse clock can hide that a file was written again, so the usual ones always count.
        usual = {name for name in now if "/" not in name and _KNOWN.fullmatch(name)}
        written = {name: now[name][0] for name in now if now[name] != before.get(name) or name in usual}
        # `scaler.pt` is only for stock runs, and a stock run on a CPU needs it deleted.
        sizes = dict.fromkeys(also, 0) | {name: size for name, size in written.items() if name != "scaler.pt"}
        _write_list(folder, sizes)


def mark_as_unfinished(folder: Path) -> None:
    """A save that is killed while it overwrites a checkpoint leaves complete files of two different steps."""
    _write_list(folder, {})


def _write_list(folder: Path, sizes: dict[str, int]) -> None:
    write_atomically(folder / LIST_FILE, json.dumps({"version": LIST_VERSION, "files": sizes}, indent=1) + "\n")


def _read_list(folder: Path) -> dict[str, int] | None:
    """None if there is no list that this release reads."""
    if not (folder / LIST_FILE).exists():
        return None
    saved = read_json(folder / LIST_FILE, "list of files")
    if isinstance(saved, dict) and saved.get("version") != LIST_VERSION:
        return None
    sizes = saved.get("files") if isinstance(saved, dict) else None
    if not (isinstance(sizes, dict) and all(isinstance(size, int) for size in sizes.values())):
        raise AutoPrecError(f"{folder / LIST_FILE} is not a list of files.")
    return sizes


def _files(folder: Path) -> dict[str, tuple[int, int]]:
    """The size and time of each file, down to the subfolders that adapters and FSDP use."""
    found = {}
    for path in sorted([*folder.glob("*"), *folder.glob("*/*")]):
        name = path.relative_to(folder).as_posix()
        # A state may be saved in a folder that holds other checkpoints.
        if not (path.name == LIST_FILE or path.suffix == ".tmp" or re.match(r"checkpoint[^/]*/", name)):
            # Another process may rename a file at any moment.
            with contextlib.suppress(OSError):
                if path.is_file():
                    found[name] = path.stat().st_size, path.stat().st_mtime_ns
    return found


def _companions(folder: Path, names: list[str]) -> Iterator[str]:
    """The files that must be there because one of `names` is."""
    for name in names:
        inside, _, base = name.rpartition("/")
        inside += "/" * bool(inside)
        if base.endswith(".index.json"):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
                shards = set(json.loads((folder / name).read_bytes())["weight_map"].values())
                yield from (inside + shard for shard in sorted(shards))
        elif shard := re.fullmatch(r"(\w+)-\d+-of-\d+(\.\w+)", base):
            yield f"{inside}{shard[1]}{shard[2]}.index.json"
        elif base == "adapter_config.json" and f"{inside}adapter_model.bin" not in names:
            yield f"{inside}adapter_model.safetensors"
        elif base.endswith(".distcp"):
            yield f"{inside}.metadata"
        elif name in (PLAN_FILE, STATE_FILE):
            yield from (PLAN_FILE, STATE_FILE)


def _fsdp_sizes(folder: Path, names: list[str]) -> dict[str, int]:
    """How long each of FSDP's files must be, by the index of its folder."""
    from torch.distributed.checkpoint import FileSystemReader

    sizes: dict[str, int] = {}
    for inside in (name.removesuffix(".metadata") for name in names if name.endswith("/.metadata")):
        try:
            parts = FileSystemReader(folder / inside).read_metadata().storage_data.values()
        # A damaged pickle can raise anything. `_problem` reports it.
        except Exception:
            continue
        for part in parts:
            name = inside + part.relative_path
            sizes[name] = max(sizes.get(name, 0), part.offset + part.length)
    return sizes


def _problem(folder: Path, name: str, size: int) -> str | None:
    """A format that shows its own end decides, so that a file may be edited. For the rest, the size does."""
    path = folder / name
    try:
        if not path.is_file():
            return _MISSING
        if path.suffix == ".safetensors":
            with safe_open(path, framework="pt"):
                return None
        if path.suffix == ".json" and (_KNOWN.fullmatch(name) or path.stat().st_size < size):
            json.loads(path.read_bytes())
            return None
        with path.open("rb") as file:
            start = file.read(2)
            file.seek(max(path.stat().st_size - 1, 0))
            end = file.read()
        is_torch = path.suffix in _TORCH_SUFFIXES
        if is_torch and start == b"PK":
            zipfile.ZipFile(path).close()
            return None
        # A pickle starts with this byte and ends with a dot. torch's older format starts as one.
        is_pickle = (is_torch or path.name == ".metadata") and _KNOWN.fullmatch(name)
        if is_pickle and not (start.startswith(b"\x80") and (is_torch or end == b".")):
            return _CUT_SHORT
        return _CUT_SHORT if path.stat().st_size < size else None
    except (SafetensorError, zipfile.BadZipFile, ValueError, RecursionError):
        return _CUT_SHORT
    except OSError as error:
        return f"cannot be read ({error.strerror or error})"


def _describe(faults: list[Fault]) -> str:
    return name_some([str(fault) for fault in sorted(faults, key=lambda fault: not fault.fatal)], limit=4)
