"""HTML for a notebook's output. No I/O.

It sets no colour of text or background, so it suits any theme, and has no style sheet, which would
apply to the whole notebook.
"""

import html
from collections.abc import Iterable, Sequence

from prefect_hetero.utils.urls import redact

_LONGEST_TEXT = 300
_CELL = "text-align:left;padding:2px 12px 2px 0;border-bottom:1px solid rgba(128,128,128,.3)"


class Markup(str):
    """HTML that was made here. Any other value is shown as text."""


def escaped(value: object, width: int = _LONGEST_TEXT) -> str:
    r"""Return a value as one line of HTML, with no secrets from URLs.

    >>> print(escaped("<b>\n$1"), escaped("abcdef", width=4))
    &lt;b&gt; <span>$</span>1 abc…
    """
    if isinstance(value, Markup):
        return value
    text = redact(str(value))
    text = text if len(text) <= width else f"{text[: width - 1]}…"
    text = html.escape("".join(each if each.isprintable() else " " for each in text))
    # Jupyter typesets what stands between two dollar signs, unless an element splits it.
    return text.replace("$", "<span>$</span>")


def paragraph(text: object) -> Markup:
    return Markup(f'<p style="margin:4px 0">{escaped(text)}</p>')


def table(header: Sequence[str], rows: Iterable[Sequence[object]], more: str = "") -> Markup:
    """Return a table, or nothing if it has no rows. `more` says what was left out."""

    def line(tag: str, cells: Sequence[object]) -> str:
        row = "".join(f'<{tag} style="{_CELL}">{escaped(cell, 80)}</{tag}>' for cell in cells)
        return f"<tr>{row}</tr>"

    if not (body := "".join(line("td", row) for row in rows)):
        return Markup()
    return Markup(
        '<div style="max-width:100%;overflow-x:auto">'
        '<table style="border-collapse:collapse;margin:4px 0;font-variant-numeric:tabular-nums">'
        f"<thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"
        f"{more and paragraph(more)}</div>"
    )


def bar(share: float) -> Markup:
    """Draw a number between 0 and 1."""
    return Markup(
        '<div style="width:120px;background:rgba(128,128,128,.2)"><div style="height:10px;'
        f'width:{share:.1%};background:#3b82f6"></div></div>'
    )


def side_by_side(parts: Iterable[Markup]) -> Markup:
    style = "display:flex;flex-wrap:wrap;gap:4px 32px;align-items:flex-start"
    return Markup(f'<div style="{style}">{"".join(parts)}</div>')
