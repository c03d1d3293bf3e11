"""`fabricscope review`: what a period cost, and which parts to repair."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fabricscope.cli.output import Format, FormatOption, note, print_json, print_rows, say

if TYPE_CHECKING:
    from fabricscope.analytics.review.summary import Review

_MOST_ROWS = 10
_COLUMNS = (
    *("type", "device", "port", "gpu", "peer_device", "peer_port", "incidents", "episodes", "relapses", "trend"),
    *("gpu_hours_lost", "is_open", "last_seen_ns", "kinds", "incident_ids", "evidence", "transceivers", "advice"),
)


def command(
    store: Annotated[str, typer.Option(help="The store to review.", metavar="DIR")],
    last: Annotated[
        str | None, typer.Option(help="How far back from the newest data. By default 7d.", metavar="SPAN")
    ] = None,
    start: Annotated[str | None, typer.Option("--from", help="In place of --last.", metavar="TIME")] = None,
    end: Annotated[str | None, typer.Option("--to", help="By default the newest data.", metavar="TIME")] = None,
    rank: Annotated[str, typer.Option(help="What orders the parts first: relapses, trend or harm.")] = "relapses",
    out: Annotated[Path | None, typer.Option(help="Also write it as one page.", metavar="FILE.html")] = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Say what was lost, to what, and which parts to repair. As CSV, it is the list of parts."""
    from fabricscope.analytics.review.summary import review
    from fabricscope.dashboards.parts.review_parts import review_report

    found = review(store, last, start=start, end=end, rank=rank)
    if out:
        out.write_text(review_report(found), encoding="utf-8")
        note(f"Wrote {out}.")
    if output is Format.JSON:
        print_json(found.model_dump(mode="json"))
    elif output is Format.CSV:
        print_rows([part.model_dump(mode="json") for part in found.parts], output, _COLUMNS)
    else:
        _print(found)


def _print(review: "Review") -> None:
    from fabricscope.dashboards.parts import review_words as words

    say(words.headline(review), "bold")
    say(words.period(review))
    say(words.comparison(review) + f" Change: {words.change(review)}." * (review.change is not None))
    say(words.alerts(review))
    for title, header, rows in words.tables(review):
        if rows and (title != "By week" or len(rows) > 1):
            shown = rows if title == "By week" else rows[:_MOST_ROWS]
            say(f"\n{title}", "bold")
            print_rows([dict(zip(header, row, strict=True)) for row in shown], Format.TABLE)
            _say_rest(len(rows) - len(shown))
    say("\nParts to repair" if review.parts else "\nNo fault was laid to a part.", "bold")
    for number, part in enumerate(review.parts[: 2 * _MOST_ROWS], 1):
        say(f"{number}. {part.name}  ({', '.join(words.marks(part))})")
        ids = ", ".join(part.incident_ids[:_MOST_ROWS]) + ", ..." * (part.incidents > _MOST_ROWS)
        for line in (words.record(part), *words.evidence(part), f"Incidents: {ids}", f"Next: {part.advice}"):
            say(f"   {line}")
    _say_rest(len(review.parts) - 2 * _MOST_ROWS)
    for text in review.notes:
        note(text)


def _say_rest(left_out: int) -> None:
    if left_out > 0:
        say(f"And {left_out:,} more, which --format json lists.")
