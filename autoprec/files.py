"""Reading and writing the small files that users keep: configs, recipes and plans."""

from __future__ import annotations

import codecs
import json
import os
from pathlib import Path
from typing import Any

import yaml

from autoprec.errors import AutoPrecError

MAX_YAML_BYTES = 256 * 1024
MAX_JSON_BYTES = 16 * 1024 * 1024
MAX_DEPTH = 16
MAX_YAML_VALUES = 10_000


def read_text(path: str | os.PathLike[str], what: str, limit: int) -> str:
    """The text of a file of at most `limit` bytes, in UTF-8, UTF-16 or Windows-1252."""
    try:
        with Path(path).expanduser().open("rb") as file:
            raw = file.read(limit + 1)
    except OSError as error:
        raise AutoPrecError(f"cannot read the {what} {path}: {error.strerror}. Check the path.") from None
    if len(raw) > limit:
        raise AutoPrecError(f"{path} is not a {what}: it is larger than the limit of {limit // 1024:,} KiB.")
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ("utf-16",) if utf16 else ("utf-8-sig", "cp1252"):
        try:
            return raw.decode(encoding)
        except UnicodeDecodeError:
            continue
    raise AutoPrecError(f"the {what} {path} is not text. Save it as UTF-8.")


def read_json(path: str | os.PathLike[str], what: str) -> Any:
    """The value in a JSON file, within the limits of size and nesting."""
    text = read_text(path, what, MAX_JSON_BYTES)
    try:
        value = json.loads(text)
    except RecursionError:
        raise _too_deep(path, what) from None
    except ValueError as error:
        raise AutoPrecError(f"the {what} {path} is not valid JSON: {error}.") from None
    _check_shape(value, path, what, max_values=MAX_JSON_BYTES)
    return value


def read_yaml(path: str | os.PathLike[str], what: str) -> dict[str, Any]:
    """The mapping in a YAML file, within the limits of size and nesting. An empty file is an empty one."""
    value = parse_yaml(read_text(path, what, MAX_YAML_BYTES), path, what)
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise AutoPrecError(f"the {what} {path} must hold `key: value` lines, not a {type(value).__name__}.")
    return value


def parse_yaml(text: str, source: object, what: str) -> Any:
    """The value of YAML text that came from `source`."""
    try:
        value = yaml.load(text, _StrictLoader)
    except RecursionError:
        raise _too_deep(source, what) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise AutoPrecError(f"the {what} {source}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise AutoPrecError(f"the {what} {source} is not valid YAML: {error}") from None
    _check_shape(value, source, what, max_values=MAX_YAML_VALUES)
    return value


def write_atomically(path: str | os.PathLike[str], text: str) -> None:
    """Write `text` so that a kill at any moment leaves either the old file or the new one."""
    target = Path(path).expanduser()
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if draft.exists():
            draft.unlink()
        raise AutoPrecError(f"cannot write {target}: {error.strerror}.") from None


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, which PyYAML settles silently, and nesting that is slow to parse."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH + 1:
            raise RecursionError
        try:
            return super().compose_node(parent, index)
        finally:
            self.depth -= 1

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        # Merge keys (`<<`) can double a mapping at every level.
        if len(node.value) > MAX_YAML_VALUES:
            raise yaml.MarkedYAMLError(problem=f"it holds more than {MAX_YAML_VALUES:,} values")

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value!r} appears twice; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node


def _check_shape(value: Any, source: object, what: str, max_values: int) -> None:
    # Counting as it walks stops a small file whose aliases expand without bound.
    pending, count = [(value, 0)], 0
    while pending:
        item, depth = pending.pop()
        count += 1
        if depth > MAX_DEPTH:
            raise _too_deep(source, what)
        if count > max_values:
            raise AutoPrecError(f"the {what} {source} holds more than the limit of {max_values:,} values.")
        if isinstance(item, dict | list):
            pending.extend((child, depth + 1) for child in (item.values() if isinstance(item, dict) else item))


def _too_deep(source: object, what: str) -> AutoPrecError:
    return AutoPrecError(f"the {what} {source} is nested deeper than the limit of {MAX_DEPTH} levels.")
