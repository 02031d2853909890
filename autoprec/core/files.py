"""Reading and writing the small files that users keep: configs, recipes and plans."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import re
from pathlib import Path
from typing import Any

import yaml

from autoprec.core.decoding import TextFile
from autoprec.errors import AutoPrecError

MAX_YAML_BYTES = 256 * 1024
MAX_JSON_BYTES = 16 * 1024 * 1024
MAX_DEPTH = 16
MAX_YAML_VALUES = 10_000
# More than autoprec writes in a plan of the largest size.
MAX_JSON_VALUES = 650_000
MAX_JSON_TEXT = 4096

_UNTYPED = "!untyped"
_NULL_AND_MERGE = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class Untyped(str):
    """A value as it was typed, without quotes. Only its key can tell whether `007` or `yes` is text."""


@dataclasses.dataclass
class YamlLimits:
    """Counts a YAML file's values while its aliases or references are expanded, and stops at the limits."""

    source: object
    what: str
    values: int = 0
    characters: int = 0

    def count(self, depth: int, text: str = "", values: int = 1) -> None:
        self.values += values
        self.characters += len(text)
        if depth > MAX_DEPTH:
            raise _too_deep(self.source, self.what)
        if self.values > MAX_YAML_VALUES:
            raise _too_many(self.source, self.what, MAX_YAML_VALUES)
        if self.characters > MAX_YAML_BYTES:
            raise AutoPrecError(
                f"the {self.what} {self.source} is larger than the limit of {MAX_YAML_BYTES // 1024} KiB "
                "once its aliases and references are written out."
            )


def as_typed(value: object) -> str:
    """The text that a single YAML value was typed as."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def read_text(path: str | os.PathLike[str], what: str, limit: int) -> str:
    """The text of a file of at most `limit` bytes, in UTF-8, UTF-16 or Windows-1252."""
    try:
        with Path(path).expanduser().open("rb") as file:
            raw = file.read(limit + 1)
    except OSError as error:
        raise AutoPrecError(f"cannot read the {what} {path}: {error.strerror}. Check the path.") from None
    if len(raw) > limit:
        raise AutoPrecError(f"{path} is not a {what}: it is larger than the limit of {limit // 1024:,} KiB.")
    return TextFile(Path(path), raw).open().read()


def read_json(path: str | os.PathLike[str], what: str) -> Any:
    """The value in a JSON file, within the limits of size and nesting."""
    text = read_text(path, what, MAX_JSON_BYTES)
    # Each value follows one of these marks. Counting them first spares the memory that parsing would take.
    if sum(map(text.count, ",[{")) > MAX_JSON_VALUES:
        raise _too_many(path, what, MAX_JSON_VALUES)
    try:
        value = json.loads(text)
    except RecursionError:
        raise _too_deep(path, what) from None
    except ValueError as error:
        raise AutoPrecError(f"the {what} {path} is not valid JSON: {error}.") from None
    _check_json(value, path, what)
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
    """The value of YAML text that came from `source`.

    `12`, `0.5` and `true` become Python's values, since `as_typed` gives their text back. Any other unquoted
    value but null is `Untyped`, where YAML's own rules would make 330 of `0512` and 1.1 of `1.10`.
    """
    try:
        return _Loader(text, source, what).get_single_data()
    except RecursionError:
        raise _too_deep(source, what) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = f"{error.problem}.{_false_space(text)}"
        raise AutoPrecError(f"the {what} {source}{line} is not valid YAML: {problem}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        raise AutoPrecError(f"the {what} {source} is not valid YAML: {error}") from None


def _false_space(text: str) -> str:
    """Text from a web page has these where YAML needs spaces. They do not show, and the parser fails lines later."""
    found = re.search(r"(?m)(^ *-?|:)\xa0", text)
    line = found and text.count("\n", 0, found.end()) + 1
    return f" Line {line} has a no-break space; type an ordinary one." if line else ""


def format_yaml(value: Any) -> str:
    """YAML text that `parse_yaml` reads back as `value`."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def write_atomically(path: str | os.PathLike[str], text: str) -> None:
    """Write `text` so that a kill at any moment leaves either the old file or the new one."""
    target = Path(path).expanduser()
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        # Renaming would put a file in the place of a device or a pipe.
        if target.exists() and not target.is_file():
            target.write_text(text, encoding="utf-8")
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise AutoPrecError(f"cannot write {target}: {error.strerror}.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


class _Loader(yaml.SafeLoader):
    """Keeps to the limits and to what was typed. It refuses a repeated key, which PyYAML settles silently."""

    def __init__(self, text: str, source: object, what: str) -> None:
        super().__init__(text)
        self.as_written, self.expanded = YamlLimits(source, what), YamlLimits(source, what)
        self.depth = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        return _UNTYPED if kind is yaml.ScalarNode and implicit[0] and tag not in _NULL_AND_MERGE else tag

    def construct_untyped(self, node: Any) -> Any:
        text = self.construct_scalar(node)
        with contextlib.suppress(ValueError, OverflowError, RecursionError):
            value = json.loads(text)
            if isinstance(value, int | float) and math.isfinite(value) and as_typed(value) == text:
                return value
        return Untyped(text)

    def compose_node(self, parent: Any, index: Any) -> Any:
        # Parsing is slow, so it stops as soon as the text itself is over a limit.
        is_key = isinstance(parent, yaml.MappingNode) and index is None
        self.as_written.count(self.depth, values=0 if is_key else 1)
        self.depth += 1
        try:
            return super().compose_node(parent, index)
        finally:
            self.depth -= 1

    def construct_document(self, node: Any) -> Any:
        # Before anything is built, since a merge key (`<<`) copies what its alias names.
        self._count(node, depth=0)
        return super().construct_document(node)

    def _count(self, node: Any, depth: int, values: int = 1) -> None:
        is_scalar = isinstance(node, yaml.ScalarNode)
        self.expanded.count(depth, node.value if is_scalar else "", values if is_scalar else 1)
        for child in () if is_scalar else node.value:
            if isinstance(node, yaml.MappingNode):
                key, child = child
                self._count(key, depth + 1, values=0)
            self._count(child, depth + 1)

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


class _Dumper(yaml.SafeDumper):
    def represent_untyped(self, text: Untyped) -> yaml.ScalarNode:
        # With the tag that YAML would guess, the text is written without quotes.
        tag = self.resolve(yaml.ScalarNode, text, (True, False))
        return self.represent_str(str(text)) if tag in _NULL_AND_MERGE else self.represent_scalar(tag, str(text))


_Loader.add_constructor(_UNTYPED, _Loader.construct_untyped)
_Dumper.add_representer(Untyped, _Dumper.represent_untyped)


def _check_json(value: Any, source: object, what: str) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            kind = type(item)
            if kind is str and len(item) > MAX_JSON_TEXT:
                raise AutoPrecError(
                    f"the {what} {source} holds a text longer than the limit of {MAX_JSON_TEXT:,} characters."
                )
            if kind is dict or kind is list:
                below += item.values() if kind is dict else item
        level = below
    if level:
        raise _too_deep(source, what)


def _too_many(source: object, what: str, limit: int) -> AutoPrecError:
    return AutoPrecError(f"the {what} {source} holds more than the limit of {limit:,} values.")


def _too_deep(source: object, what: str) -> AutoPrecError:
    return AutoPrecError(f"the {what} {source} is nested deeper than the limit of {MAX_DEPTH} levels.")
