"""HTML from the Jinja2 templates in templates/. They escape every plain string, so users' text stays text."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from core.reporting.logs import format_value

if TYPE_CHECKING:
    import jinja2


class Html(str):
    """Markup that is safe as it stands, and is therefore not escaped."""

    def __html__(self) -> str:
        return str(self)


@functools.cache
def _templates() -> "jinja2.Environment":
    import jinja2

    return jinja2.Environment(
        loader=jinja2.PackageLoader("core.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        auto_reload=False,
    )


def render(template: str, **values: object) -> Html:
    """The file templates/<template>.html, filled in."""
    return Html(_templates().get_template(f"{template}.html").render(values))


def titled(title: str, *content: Any) -> Html:
    """A figure with its heading. The content is `Html` or plain text."""
    return render("titled", title=title, content=content)


def table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> Html:
    """A table, with floats to four significant digits."""
    cells = [[_cell(value) for value in row] for row in rows]
    return render("table", header=header, rows=cells)


def _cell(value: object) -> object:
    return format_value(value) if value is None or isinstance(value, float) else value


def page(title: str, sections: Mapping[str, Sequence[Html]]) -> bytes:
    """A whole page in UTF-8, which loads nothing else. Sections without figures are left out."""
    return render("page", title=title, sections=sections).encode(errors="backslashreplace")
