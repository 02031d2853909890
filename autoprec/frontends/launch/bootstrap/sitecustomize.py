"""Python runs this as it starts, in each process below `autoprec run` or `autoprec.enable()`.

They put this folder on PYTHONPATH. Any Python on the machine may come here, so it uses no new syntax.
"""

import importlib.util
import os
import sys


def _start():  # type: ignore[no-untyped-def]
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    try:
        from autoprec.frontends.launch.activation import enable_here
    except (ImportError, SyntaxError):
        if importlib.util.find_spec("torch"):
            sys.stderr.write("autoprec: not installed for " + sys.executable + ", which runs without it.\n")
    else:
        enable_here()
    # This file hides any other of its name, so run that one too.
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        sys.modules[__name__] = this
        if error.name != __name__:
            raise


if __name__ == "sitecustomize":
    _start()
