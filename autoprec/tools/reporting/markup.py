"""HTML and SVG elements. All text is escaped on its way in, so nothing else needs to remember to."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

from autoprec.tools.reporting.wording import printable


class Markup(str):
    """Text that is already HTML."""


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """An element. In attribute names, `class_` is `class` and `text_anchor` is `text-anchor`."""
    spelt = "".join(f' {key.strip("_").replace("_", "-")}="{_escaped(value)}"' for key, value in attributes.items())
    return Markup(f"<{name}{spelt}>{joined(children)}</{name}>")


def joined(children: Iterable[object]) -> Markup:
    return Markup("".join(child if isinstance(child, Markup) else _escaped(child) for child in children))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], kind: str) -> Markup:
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("table", tag("tr", *(tag("th", heading) for heading in headings)), *body, class_=kind)


def details(summary: object, *children: object) -> Markup:
    return tag("details", tag("summary", summary), *children)


def _escaped(value: object) -> str:
    # A tenth of a pixel is enough for a coordinate.
    return f"{value:.1f}" if isinstance(value, float) else html.escape(printable(value))
