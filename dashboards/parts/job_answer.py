"""The answer of `fabricscope why`, for the top of the Jobs page."""

from fabricscope.analytics.views.health import Status, Verdict
from fabricscope.analytics.why.answer import Answer
from fabricscope.dashboards import markup
from fabricscope.dashboards.markup import Html, tag

_MOST_SUSPECTS = 5


def answer_card(answer: Answer, is_stale: bool) -> Html:
    """`is_stale` if the page follows a stream that has stopped, when good news is no news."""
    suspects = [
        tag("li", tag("b", who), f": {why}" if why else None)
        for who, why in answer.suspects_in_words()[:_MOST_SUSPECTS]
    ]
    if rest := answer.suspects[_MOST_SUSPECTS:]:
        suspects.append(tag("li", f"and {len(rest):,} more"))
    timeline = [tag("li", tag("span", when, style="detail"), " ", what) for when, what in answer.dated_timeline()]
    parts = {
        "Suspects": tag("ol", *suspects, style="notes") if suspects else None,
        "Timeline": tag("ul", *timeline, style="notes") if timeline else None,
        "Cleared": markup.notes(answer.checked) if answer.checked else None,
        "Collect": markup.notes(answer.missing) if answer.missing else None,
    }
    lines = (("Cost: ", answer.cost), ("Next: ", answer.action))
    return tag(
        "div",
        markup.banner(
            Verdict(_status(answer, is_stale), answer.headline, answer.summary),
            *(tag("p", tag("b", label), text) for label, text in lines if text),
        ),
        tag(
            "div",
            *(tag("div", tag("div", name, style="name"), part, style="tile") for name, part in parts.items() if part),
            style="tiles",
        ),
        style="answer",
    )


def _status(answer: Answer, is_stale: bool) -> Status:
    if answer.verdict in ("none", "unknown"):
        return "healthy" if answer.verdict == "none" and not is_stale else "unknown"
    return "resolved" if answer.incidents and answer.incidents[0].state == "resolved" else "warning"
