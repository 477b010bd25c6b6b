"""The pieces of a report page. Every plain string that goes in is escaped, and so stays text."""

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from core.reporting.logs import format_value

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2330; max-width: 1180px; margin: 2em auto }
html { padding: 0 1em }
h1 { overflow-wrap: anywhere }
h2 { margin-top: 1.6em; border-bottom: 1px solid #d8dce4 }
h3 { margin: .6em 0 .3em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: .2em .7em; border-bottom: 1px solid #e8eaef; text-align: left; overflow-wrap: break-word }
section { display: flex; flex-wrap: wrap; gap: 1em 2em }
section > div { max-width: 100%; overflow-x: auto }
svg { font-size: 11px }
.legend { max-width: 360px; font-size: 13px }
.legend span { margin-right: .8em }
.matrix td { text-align: center; min-width: 1.6em; padding: .2em .3em }
.long tr:first-child th { writing-mode: vertical-rl; text-align: right }
.gallery { display: flex; flex-wrap: wrap; gap: 12px }
figure { margin: 0; width: min-content; min-width: 128px }
img { height: 128px; image-rendering: pixelated }
figcaption { font-size: 12px; white-space: pre-line; overflow-wrap: anywhere }
"""


class Html(str):
    """Markup that is safe as it stands."""


def tag(name: str, *children: Any, **attributes: Any) -> Html:
    """An element. In attribute names, "_" stands for "-" and a final one is dropped."""
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(x))}"' for key, x in attributes.items()
    )
    inside = "".join(child if isinstance(child, Html) else html.escape(str(child)) for child in children)
    return Html(f"<{name}{listed}>" + ("" if name in ("img", "meta") else f"{inside}</{name}>"))


def table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> Html:
    """A table, with floats to four significant digits."""
    body = (
        tag("tr", *(tag("td", format_value(x) if x is None or isinstance(x, float) else x) for x in row))
        for row in rows
    )
    return tag("table", tag("tr", *(tag("th", name) for name in header)), *body)


def page(title: str, sections: Mapping[str, Sequence[Html]]) -> bytes:
    """A whole page, which loads nothing else. Empty sections are left out."""
    head = tag("head", tag("meta", charset="utf-8"), tag("title", title), tag("style", Html(_STYLE)))
    parts = (
        part
        for name, items in sections.items()
        if items
        for part in (tag("h2", name), tag("section", *items))
    )
    return f"<!doctype html>\n{tag('html', head, tag('body', tag('h1', title), *parts), lang='en')}\n".encode(
        errors="backslashreplace"
    )
