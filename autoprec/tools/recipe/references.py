"""Writes out a recipe's `${...}` references, within the limits of a recipe's size."""

from __future__ import annotations

import math
import re
from typing import Any

from omegaconf import MISSING, DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from autoprec.core.files import MAX_YAML_BYTES, Untyped, YamlLimits
from autoprec.errors import AutoPrecError

# References can refer to references, so a few dozen could expand to gigabytes.
MAX_REFERENCES = 16
# OmegaConf parses what is inside the braces slowly.
_TOO_LONG = re.compile(r"\$\{[^}]{1000}")


def resolve_references(values: dict[str, Any], name: str) -> dict[str, Any]:
    """`values` with each reference replaced. OmegaConf sees a copy, since it cannot hold `Untyped` text."""
    size = YamlLimits(name, "recipe")
    counts: list[int] = []
    copy = _plain_copy(values, size, counts, depth=0)
    if not counts:
        return values
    if sum(counts) > MAX_REFERENCES:
        raise AutoPrecError(f"the recipe {name} holds more than the limit of {MAX_REFERENCES} ${{...}} references.")
    # OmegaConf builds a whole text before it can be measured. No chain of references can make one longer than this.
    if size.characters * math.prod(counts) > 8 * MAX_YAML_BYTES:
        raise AutoPrecError(f"the references in the recipe {name} could take it far past its size limit. Use fewer.")
    try:
        return _resolved(OmegaConf.create(copy), values, YamlLimits(name, "recipe"), depth=0)
    except OmegaConfBaseException as error:
        raise AutoPrecError(f"the recipe {name}, key {error.full_key}: {str(error).splitlines()[0]}") from None


def missing_key(value: Any, key: str = "") -> str | None:
    """The first key whose value is `???`, which OmegaConf's users write for "to be given"."""
    if not isinstance(value, dict):
        return key if value == MISSING else None
    return next(filter(None, (missing_key(item, f"{key}.{name}".lstrip(".")) for name, item in value.items())), None)


def _plain_copy(value: Any, size: YamlLimits, counts: list[int], depth: int) -> Any:
    """A copy in built-in types. `counts` gains the number of references in each text that has some."""
    size.count(depth, value if isinstance(value, str) else "")
    if isinstance(value, dict):
        size.count(depth, "".join(map(str, value)), values=0)
        return {_plain(key): _plain_copy(item, size, counts, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain_copy(item, size, counts, depth + 1) for item in value]
    if not isinstance(value, str | int | float | None):
        raise AutoPrecError(f"the recipe {size.source} holds a {type(value).__name__}. Remove its YAML tag.")
    if _is_reference(value):
        if _TOO_LONG.search(str(value)):
            raise AutoPrecError(f"the recipe {size.source} holds a reference over the limit of 1,000 characters.")
        counts.append(str(value).count("${"))
    return _plain(value)


def _resolved(node: Any, typed: Any, size: YamlLimits, depth: int) -> Any:
    """The value of OmegaConf's `node`. `typed` is what the recipe has in its place."""
    size.count(depth, node if isinstance(node, str) else "")
    if not isinstance(node, DictConfig | ListConfig):
        return Untyped(node) if isinstance(node, str) else node
    keys: list[Any] = list(node) if isinstance(node, DictConfig) else list(range(len(node)))
    written = isinstance(typed, dict | list)
    items = {}
    for key in keys:
        size.count(depth, key if isinstance(key, str) else "", values=0)
        if written and not _is_reference(str(typed[key])):
            items[key] = typed[key]
            _plain_copy(items[key], size, [], depth + 1)
        else:
            items[key] = _resolved(node[key], typed[key] if written else None, size, depth + 1)
    return items if isinstance(node, DictConfig) else list(items.values())


def _is_reference(value: Any) -> bool:
    return isinstance(value, str) and "${" in value


def _plain(value: Any) -> Any:
    return str(value) if isinstance(value, str) else value
