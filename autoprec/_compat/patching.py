"""`patched`: the one way in which autoprec changes an attribute of somebody else's object."""

from __future__ import annotations

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from autoprec._compat.patches import check_listed

_INHERITED = object()
_lock = threading.RLock()
# By owner and name: the value from before the first patch, and the patches that are on, oldest first.
_patches: dict[tuple[int, str], tuple[Any, list[patched]]] = {}


class patched:
    """Sets `owner.name` to `value` for the length of a `with` block.

    Several patches of one attribute may come off in any order, as those of two runs do: the newest that is left is
    in force, and the last restores the original. On an instance, this also gets ahead of an overridden method.
    """

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self._owner, self._name, self._value = owner, name, value
        if isinstance(owner, type | types.ModuleType):
            check_listed(name)

    def __enter__(self) -> None:
        owner, name = self._owner, self._name
        with _lock:
            own, visible = vars(owner).get(name, _INHERITED), getattr(owner, name)
            setattr(owner, name, self._value)
            # A property, or a setting in one of torch's config modules, never shows in `vars`.
            original = own if name in vars(owner) else visible
            self._original, self._active = _patches.setdefault((id(owner), name), (original, []))
            self._active.append(self)

    def __exit__(self, *error: object) -> None:
        owner, name = self._owner, self._name
        with _lock:
            original, active = self._original, self._active
            active.remove(self)
            if not active:
                _patches.pop((id(owner), name), None)
            if self._is_covered():
                return
            if active or original is not _INHERITED:
                setattr(owner, name, active[-1]._value if active else original)
            elif name in vars(owner):
                delattr(owner, name)

    def _is_covered(self) -> bool:
        return False


class intercepted(patched):
    """Calls of `owner.name(...)` become `handler(original, ...)`.

    If another library has wrapped the attribute by the end of the block, the patch stays and passes calls through.
    """

    def __init__(self, owner: Any, name: str, handler: Callable[..., Any]) -> None:
        original, self._is_on = getattr(owner, name), True

        @functools.wraps(original)
        def intercept(*args: Any, **kwargs: Any) -> Any:
            return handler(original, *args, **kwargs) if self._is_on else original(*args, **kwargs)

        super().__init__(owner, name, intercept)

    def _is_covered(self) -> bool:
        self._is_on = False
        return getattr(self._owner, self._name) is not self._value


def intercept_once(owner: Any, name: str, handler: Callable[..., Any]) -> None:
    """This thread's next call of `owner.name(...)` becomes `handler(original, ...)`."""
    thread, patch = threading.get_ident(), contextlib.ExitStack()

    def once(original: Callable[..., Any], *args: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*args)
        patch.close()
        return handler(original, *args)

    # So that no other thread's patch comes between reading the attribute and setting it.
    with _lock:
        patch.enter_context(intercepted(owner, name, once))


def patched_if_there(owner: Any, name: str, value: Any) -> contextlib.AbstractContextManager[None]:
    """For a private setting, which needs no changing in a release that has dropped it."""
    return patched(owner, name, value) if hasattr(owner, name) else contextlib.nullcontext()


@contextlib.contextmanager
def added(owner: type, name: str, value: Any) -> Iterator[None]:
    """Gives the class `owner` an attribute that it does not have."""
    check_listed(name)
    setattr(owner, name, value)
    yield
    delattr(owner, name)
