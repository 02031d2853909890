"""Module names: globs, repeated layers, and the same module under PEFT's wrappers."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Iterator, Mapping

from autoprec.errors import AutoPrecError, did_you_mean

# Starts the names of a run's second and later models, as in "@1.encoder" and "@AutoencoderKL.encoder".
OTHER_MODEL = "@"
# Stands in a plan for the arithmetic of the loss that lies outside every module.
LOSS = "@loss"
# Ends the name of an auxiliary model's outputs, which are otherwise rounded to the dtype that its caller is used to.
EXIT = "(output)"

_PEFT_ROOT = re.compile(r"^base_model(\.model)?(\.|$)")
_PEFT_INNER = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.|$)")
_ADAPTER = re.compile(r"(^|\.)(lora_|ia3_|prompt_encoder|trainable_tokens_)")
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def bare(name: str) -> str:
    """The name that a module has in the model without its PEFT wrappers."""
    return _PEFT_INNER.sub("", _PEFT_ROOT.sub("", name))


def is_adapter(name: str) -> bool:
    """Whether the module is one that PEFT has added, such as a LoRA matrix."""
    return _ADAPTER.search(name) is not None


def is_found(name: str) -> bool:
    """Whether `name` is of the loss or of a model that the run finds by itself, and so may not be known yet."""
    return name.startswith(OTHER_MODEL) and not name[1:2].isdigit()


def role(name: str) -> str:
    """The name with its layer number replaced by `{}`, which alike modules of all layers share."""
    return _INDEX.sub("{}", name, count=1)


def abbreviate(names: Iterable[str]) -> list[str]:
    """Alike names as one each: `layers.{0-3,7}.mlp`."""
    layers: dict[str, list[int]] = {}
    for name in names:
        index = _INDEX.search(name)
        layers.setdefault(role(name), []).extend([int(index.group())] if index else [])
    return [pattern.replace("{}", _spans(numbers)) or "(the model)" for pattern, numbers in layers.items()]


def lineage(name: str) -> Iterator[str]:
    """`name`, then each module that encloses it, up to the root."""
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""


def match_overrides(overrides: Mapping[str, str], names: Iterable[str], strict: bool = True) -> dict[str, str]:
    """For each module that an override covers, the glob that decides.

    A glob covers the modules that it matches and all inside them. Where several cover a module, the one
    that spells out most characters wins, and then the later one. If `strict`, a glob must match something.
    """
    names = list(names)
    decided: dict[str, str] = {}
    for glob in sorted(overrides, key=lambda glob: len(glob.replace("*", ""))):
        hits = {name for name in names if _matches(name, glob)}
        if strict and not hits and not is_found(glob):
            raise AutoPrecError(f"the override {glob!r} matches no module.{_nearest_glob(glob, names)}")
        covered = [name for name in names if not hits.isdisjoint(lineage(name))]
        covered = [name for name in covered if glob.endswith(EXIT) or not name.endswith(EXIT)]
        decided.update({name: glob for name in covered if glob.startswith(OTHER_MODEL) or not is_found(name)})
    return decided


def _matches(name: str, glob: str) -> bool:
    if is_found(name):
        # Only a glob that names it reaches into an auxiliary model which was never handed over.
        return glob.startswith(OTHER_MODEL) and fnmatch.fnmatchcase(name, glob)
    own = name.partition(".")[2] if name.startswith(OTHER_MODEL) else name
    return any(fnmatch.fnmatchcase(spelling, glob) for spelling in (name, own, bare(own)))


def _nearest_glob(glob: str, names: list[str]) -> str:
    endings = {"*." + name.rpartition(".")[2] for name in names if "." in name}
    return did_you_mean(glob, sorted({*names, *endings, *(role(name).replace("{}", "*") for name in names)}))


def _spans(numbers: list[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs)
    return text if text.isdigit() else f"{{{text}}}"
