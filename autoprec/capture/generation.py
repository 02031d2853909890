"""Guarding `generate`: each call of the model in it is checked before anything is made of its outputs."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

from autoprec.core.guard import CallGuard, GuardedCall, Handler, inside, this_thread
from autoprec.core.trees import outer_modules


def generate(call: GuardedCall, check: Handler) -> Any:
    """The result of `call`, which runs once. `check` makes its calls of the model and of its parts, as of an encoder.

    So a streamer, a logits processor and a stopping criterion see each token once, and none that has overflowed.
    """
    thread = threading.get_ident()

    def handle(inner: GuardedCall) -> Any:
        if threading.get_ident() != thread or check in this_thread.inside:
            return inner.run()
        with inside(check):
            return check(inner)

    with contextlib.ExitStack() as guards:
        for module in outer_modules(call.module):
            guards.enter_context(CallGuard(module, handle))
        return call.run()
