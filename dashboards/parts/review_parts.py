"""A review in HTML, for its page and as one file without scripts that can be mailed or printed."""

from collections.abc import Sequence

from fabricscope.analytics.review.losses import Loss
from fabricscope.analytics.review.parts import Part
from fabricscope.analytics.review.summary import Review
from fabricscope.dashboards import markup
from fabricscope.dashboards.markup import Html, tag
from fabricscope.dashboards.parts import review_words as words
from fabricscope.dashboards.spelling import spell
from fabricscope.model.text import plural

_MOST_ROWS, _MOST_WEEKS, _MOST_PARTS = 10, 53, 50
_TONES = {"open": "warning", "getting worse": "degraded"}


def summary(review: Review) -> Html:
    repeaters, share = sum(part.relapses > 0 for part in review.parts), review.alerts.false_share
    tiles = [
        ("Against the period before", words.change(review), words.comparison(review)),
        ("Parts to repair", f"{len(review.parts):,}", f"{repeaters:,} failed more than once."),
        ("False alarms", "no alerts" if share is None else spell(share, "fraction"), words.alerts(review)),
    ]
    said = tag("p", " ".join([words.period(review), *review.notes]), style="detail")
    return tag("div", tag("div", words.headline(review), style="headline"), said, markup.tiles(tiles))


def losses(review: Review) -> Html:
    sections = []
    groups: tuple[Sequence[Loss], ...] = (review.by_kind, review.by_job, review.by_week)
    for (title, header, rows), own in zip(words.tables(review), groups, strict=True):
        kept = slice(-_MOST_WEEKS, None) if own is review.by_week else slice(_MOST_ROWS)
        top = max((one.gpu_hours_lost or 0 for one in own), default=0)
        drawn = [(*row[:2], _bar(row[2], loss, top), *row[3:]) for row, loss in zip(rows[kept], own[kept], strict=True)]
        if drawn and (own is not review.by_week or len(drawn) > 1):
            note = f"{len(drawn)} of {len(rows):,}" * (len(rows) > len(drawn))
            sections.append(tag("div", markup.heading(title, note), markup.table(header, drawn, (1, 2, 3))))
    return tag("div", *sections, style="columns")


def _bar(text: str, loss: Loss, top: float) -> Html:
    width = 100 * (loss.gpu_hours_lost or 0) / (top or 1)
    return Html(f'<div class="fs-bar" style="background-size: {width:.0f}% 100%">{markup.join([text])}</div>')


def part(number: int, one: Part) -> Html:
    badges = tag("div", *(markup.badge(mark, _TONES.get(mark, "unknown")) for mark in words.marks(one)))
    return tag(
        "div",
        tag("div", tag("span", f"{number}. {one.name}", style="title"), badges, style="row"),
        tag("div", words.record(one)),
        tag("div", markup.notes(words.evidence(one)), style="detail"),
        tag("div", tag("b", "Next: "), one.advice),
        style="card",
    )


def review_report(review: Review) -> str:
    cards = [tag("div", part(number, one), style="tile") for number, one in enumerate(review.parts[:_MOST_PARTS], 1)]
    rest = len(review.parts) - len(cards)
    return markup.document(
        f"Cluster review, {words.period(review)}",
        tag("h2", "Cluster review"),
        summary(review),
        losses(review),
        markup.heading("Parts to repair", f"the first {len(cards)} of {len(review.parts):,}" * bool(rest)),
        *(cards or [markup.empty("No fault was laid to a part.")]),
        tag(
            "p",
            "A GPU-hour lost is an hour's work of one GPU that was not done. A relapse is a failure of a part that "
            f"had failed before. Worked out by fabricscope from {plural(review.incidents, 'incident')}.",
            style="detail",
        ),
    )
