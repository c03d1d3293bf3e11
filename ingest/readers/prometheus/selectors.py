"""Which series one query asks for, and how to ask for fewer."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from fabricscope.ingest.readers.prometheus.assembly import Assembler
from fabricscope.ingest.readers.schedulers.pods import POD_METRICS

_QUERIES = 12


@dataclass(frozen=True)
class Selector:
    """The series whose `label` has one of the `values`, and which pass the other matchers."""

    values: tuple[str, ...]
    matchers: tuple[str, ...]
    split_by: tuple[str, ...]
    """The labels that have not divided it yet."""
    label: str = "__name__"

    def __str__(self) -> str:
        return f"{{{','.join([_one_of(self.label, '=~', self.values), *self.matchers])}}}"

    def split(self, values_of: Callable[[str], Sequence[str]]) -> list["Selector"]:
        """Smaller ones that together select the same, or none if no label divides it."""
        if len(self.values) > 1:
            half = len(self.values) // 2
            return [replace(self, values=self.values[:half]), replace(self, values=self.values[half:])]
        for label in self.split_by:
            if values := tuple(values_of(label)):
                own, others = (
                    _one_of(self.label, "=~", self.values),
                    tuple(one for one in self.split_by if one != label),
                )
                # The rest are the series that lack the label, or that begin later.
                rest = replace(self, matchers=(*self.matchers, _one_of(label, "!~", values)), split_by=others)
                return [Selector(values, (own, *self.matchers), others, label), rest]
        return []


def selectors_for(metrics: Iterable[str], assembler: Assembler, match: str | None) -> list[Selector]:
    """Few enough that a poll is quick, and enough that they can be fetched side by side."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for metric in sorted(metrics):
        narrowing = 'source!=""' if assembler.exporters.wants(metric) == "streamed" else POD_METRICS.get(metric)
        matchers = (narrowing, match and match.strip().strip("{},"))
        groups.setdefault(tuple(filter(None, matchers)), []).append(metric)
    split_by = (*assembler.exporters.place_labels, "pod")
    return [
        Selector(tuple(names[start::_QUERIES]), matchers, split_by)
        for matchers, names in groups.items()
        for start in range(min(_QUERIES, len(names)))
    ]


def _one_of(label: str, operator: str, values: Sequence[str]) -> str:
    expression = "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", value) for value in values)
    return f"{label}{operator}{json.dumps(expression, ensure_ascii=False)}"
