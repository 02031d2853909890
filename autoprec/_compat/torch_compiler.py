"""The private parts of torch's compiler. Importing this imports the compiler, which takes a second."""

from __future__ import annotations

from autoprec._compat.torch_private import find

# Without these, a model that is compiled with `fullgraph` may refuse its guard.
skip_code = find("torch._dynamo.eval_frame:skip_code", lambda code: None)
_translator = find("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx", lambda: None)


def needs_one_graph() -> bool:
    """Whether the code that is being traced was compiled with `fullgraph`."""
    return bool(getattr(_translator(), "one_graph", False))
