"""Which series one query asks for, and how to ask for fewer."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from fabricscope.ingest.readers.prometheus.assembly import Assembler
from fabricscope.ingest.readers.schedulers.pods import POD_METRICS

_QUERIES = 12
# Labels with many values, of which a series has one.
_SPLIT_BY = (
    *("source", "instance", "node", "kubernetes_node", "host", "hostname", "Hostname", "guid", "pod"),
    *("interface_name", "interface_interface_id", "ifName", "device", "port"),
)


@dataclass(frozen=True)
class Selector:
    """The series whose `label` has one of the `values`, and which pass the other matchers."""

    values: tuple[str, ...]
    matchers: tuple[str, ...] = ()
    label: str = "__name__"

    def __str__(self) -> str:
        return f"{{{','.join([_one_of(self.label, '=~', self.values), *self.matchers])}}}"

    def split(self, values_of: Callable[[str], Sequence[str]]) -> list["Selector"]:
        """Smaller ones that together select the same, or none if no label divides it."""
        if len(self.values) > 1:
            half = len(self.values) // 2
            return [replace(self, values=self.values[:half]), replace(self, values=self.values[half:])]
        for label in _SPLIT_BY[_SPLIT_BY.index(self.label) + 1 if self.label in _SPLIT_BY else 0 :]:
            if any(matcher.startswith(f"{label}!~") for matcher in self.matchers):
                continue
            if values := tuple(values_of(label)):
                own = _one_of(self.label, "=~", self.values)
                # The rest are the series that lack the label, or that begin later.
                rest = replace(self, matchers=(*self.matchers, _one_of(label, "!~", values)))
                return [Selector(values, (own, *self.matchers), label), rest]
        return []


def selectors_for(metrics: Iterable[str], assembler: Assembler, match: str | None) -> list[Selector]:
    """Few enough that a poll is quick, and enough that they can be fetched side by side."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for metric in sorted(metrics):
        narrowing = 'source!=""' if assembler.exporters.wants(metric) == "streamed" else POD_METRICS.get(metric)
        matchers = (narrowing, match and match.strip().strip("{},"))
        groups.setdefault(tuple(filter(None, matchers)), []).append(metric)
    return [
        Selector(tuple(names[start::_QUERIES]), matchers)
        for matchers, names in groups.items()
        for start in range(min(_QUERIES, len(names)))
    ]


def _one_of(label: str, operator: str, values: Sequence[str]) -> str:
    expression = "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", value) for value in values)
    return f"{label}{operator}{json.dumps(expression, ensure_ascii=False)}"
