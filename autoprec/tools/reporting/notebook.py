"""`report`: a run's report for a notebook's cell."""

from __future__ import annotations

import html
import os
from pathlib import Path

from autoprec.tools.reporting.history import History, read_run
from autoprec.tools.reporting.page import run_page
from autoprec.tools.reporting.terminal import run_text


class Report:
    """Shows as the page in a notebook, and as text elsewhere."""

    def __init__(self, history: History) -> None:
        self._history = history

    def __repr__(self) -> str:
        return run_text(self._history)

    def _repr_html_(self) -> str:
        # The frame keeps the page's style sheet away from the notebook.
        page = html.escape(run_page(self._history))
        return f'<iframe title="autoprec report" srcdoc="{page}" style="width:100%;height:900px;border:0"></iframe>'


def report(run: str | os.PathLike[str]) -> Report:
    """What `autoprec report` shows. Put it last in a notebook's cell, or print it.

    Args:
        run: A run's output folder, or a saved plan.
    """
    return Report(read_run(Path(run).expanduser()))
