"""The pieces of HTML that the pages and the report share. Anything that is not `Html` is escaped."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # which takes a second to import
    from fabricscope.analytics.views.health import Indicator, Verdict

STYLE = (files("fabricscope.dashboards") / "style.css").read_text(encoding="utf-8")
# Status is told by a shape and a word as well as by colour.
_MARKS = {"healthy": "✓", "degraded": "!", "warning": "✕", "unknown": "?", "resolved": "\N{BLACK SQUARE}"}
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
_PAGE_STYLE = """
body { max-width: 68rem; margin: 1.5rem auto; padding: 0 1rem; font: 15px/1.45 system-ui, sans-serif; color: #262a33;
       background: #fff; }
body > * { margin-bottom: 1.2rem; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: rgba(128, 138, 154, 0.12); padding: 0.8rem; }
"""
# Charts are drawn for a white page.
_DARK_STYLE = "@media screen and (prefers-color-scheme: dark) { body { color: #e6e8ec; background: #14171d; } }"


class Html(str):
    """Markup that is safe as it is."""


def join(parts: Iterable[object]) -> Html:
    return Html(
        "".join(part if isinstance(part, Html) else html.escape(str(part)) for part in parts if part is not None)
    )


def tag(name: str, *children: object, style: str = "", **attributes: str) -> Html:
    """`style` is a list of classes, without their `fs-` prefix."""
    if style:
        attributes["class"] = " ".join(f"fs-{one}" for one in style.split())
    listed = "".join(f' {key}="{html.escape(value)}"' for key, value in attributes.items())
    return Html(f"<{name}{listed}>{join(children)}</{name}>")


def document(title: str, *body: object, script: Html | None = None) -> str:
    """A whole page, which loads nothing."""
    head = tag(
        "head",
        Html(f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'),
        Html('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        tag("title", title),
        tag("style", Html(STYLE + _PAGE_STYLE + _DARK_STYLE * (script is None))),
        script and tag("script", script),
    )
    return "<!doctype html>\n" + tag("html", head, tag("body", *body), lang="en")


def plain(text: str) -> str:
    """For the places where Streamlit reads Markdown. A word joiner keeps `:name:` and `www.` from being recognised."""
    return re.sub(r"[!-/:-@\[-`{-~]", lambda match: "\\" + match[0] + "\u2060" * (match[0] in ":.@"), text)


def mark(tone: str) -> Html:
    return tag("span", _MARKS[tone], style=f"mark {tone}")


def status(tone: str, word: str | None = None) -> Html:
    return tag("span", mark(tone), word or tone, style="status")


def badge(text: str, tone: str = "unknown") -> Html:
    return tag("span", text, style=f"badge {tone}")


def banner(verdict: Verdict, *more: Html | None) -> Html:
    words = tag("div", tag("div", verdict.headline, style="headline"), tag("p", verdict.detail), *more)
    return tag("div", mark(verdict.status), words, style=f"banner {verdict.status}", role="status")


def tiles(items: Iterable[Indicator | tuple[str, str, str]]) -> Html:
    """A plain name, value and detail passes no judgement."""
    made = (
        _tile(*one) if isinstance(one, tuple) else _tile(one.name, one.value, one.detail, status(one.status, one.word))
        for one in items
    )
    return tag("div", *made, style="tiles")


def _tile(name: str, value: str, detail: str, judged: Html | None = None) -> Html:
    return tag(
        "div",
        tag("div", name, style="name"),
        tag("div", tag("span", value, style="value"), judged, style="line"),
        tag("div", detail, style="detail"),
        style="tile",
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]], numbers: Iterable[int] = ()) -> Html:
    """`numbers` are the columns to align right. An empty cell is shown as unknown."""
    styles = ["number" if column in set(numbers) else "" for column in range(len(header))]

    def row(kind: str, cells: Sequence[object]) -> Html:
        shown = ("\N{EN DASH}" if cell is None else cell for cell in cells)
        return tag("tr", *(tag(kind, cell, style=style) for cell, style in zip(shown, styles, strict=True)))

    body = tag("tbody", *(row("td", cells) for cells in rows))
    return tag("div", tag("table", tag("thead", row("th", header)), body), style="table")


def heading(title: str, note: str = "") -> Html:
    return tag("div", tag("h3", title), tag("span", note) if note else None, style="heading")


def empty(title: str, *advice: object) -> Html:
    """What is missing, and how to get it."""
    return tag("div", tag("b", title), tag("p", *advice) if advice else None, style="empty")


def notes(lines: Iterable[str]) -> Html:
    return tag("ul", *(tag("li", line) for line in lines), style="notes")
