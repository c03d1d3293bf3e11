"""The answer of `why`, on one screen."""

import shutil
import sys
import textwrap

from fabricscope.analytics.why.answer import Answer
from fabricscope.cli.output import say
from fabricscope.model.text import plural

_STYLES = {"none": "bold green", "unknown": "bold yellow"}
_LABEL_WIDTH, _WIDEST = 10, 120
_MOST_SUSPECTS, _MOST_JOBS = 5, 5


def print_answer(answer: Answer) -> None:
    say(f"{answer.headline}  [{answer.verdict}]", _STYLES.get(answer.verdict, "bold red"))
    say(_wrapped(answer.summary, "", ""))
    say()
    others, rest = answer.other_jobs[:_MOST_JOBS], answer.other_jobs[_MOST_JOBS:]
    also = f"The data has {plural(len(answer.other_jobs), 'other job')}: {', '.join(others)}{', ...' * bool(rest)}"
    sections = {
        "Suspects" if len(answer.suspects) > 1 else "Suspect": _suspects(answer),
        "Cost": [answer.cost],
        "Timeline": _timeline(answer),
        "Cleared": answer.checked,
        "Collect": answer.missing,
        "Next": [answer.action],
        "Also": [f"{also}. Choose one with --job."] if others else [],
    }
    for label, lines in sections.items():
        for number, line in enumerate(filter(None, lines)):
            say(_wrapped(line, ("" if number else label).ljust(_LABEL_WIDTH), " " * (_LABEL_WIDTH + 2)))


def _suspects(answer: Answer) -> list[str]:
    lines = [f"{who}: {why}" if why else who for who, why in answer.suspects_in_words()[:_MOST_SUSPECTS]]
    rest = len(answer.suspects) - len(lines)
    return lines + [f"and {rest:,} more, which --format json lists"] * (rest > 0)


def _timeline(answer: Answer) -> list[str]:
    """Times of day stand under each other."""
    dated = [(when if " " in when else " " * 11 + when, what) for when, what in answer.dated_timeline()]
    width = max((len(when) for when, _ in dated), default=0)
    return [f"{when:{width}}  {what}" for when, what in dated]


def _wrapped(text: str, first: str, rest: str) -> str:
    """A pipe has no width to respect, and folded lines would defeat grep."""
    if not sys.stdout.isatty():
        return first + text
    width = min(shutil.get_terminal_size().columns, _WIDEST)
    return textwrap.fill(text, width, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False)
