"""Finds the path rule, device and port of a series, from its metric's name and its labels."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator

from fabricscope.ingest.readers.formats.telegraf import full_path
from fabricscope.ingest.readers.metrics.paths import PathMap, Target, built_in_rules, plain
from fabricscope.ingest.readers.prometheus.gnmi_names import GnmiNames, tag_names
from fabricscope.ingest.readers.settings import PathRule
from fabricscope.model.settings import Settings, packaged_yaml

GNMI = "gnmic or Telegraf"
HOST_LABELS = ("hostname", "node", "instance")

Labels = Mapping[str, str]
_Templates = Annotated[tuple[str, ...], BeforeValidator(lambda given: (given,) if isinstance(given, str) else given)]
_FIELD = re.compile(r"\{(\w+)\}")
_REMEMBERED = 100_000


class Exporter(Settings):
    """An entry of exporters.yaml, which explains the keys."""

    program: str
    metrics: re.Pattern[str]
    path: _Templates
    tags: dict[str, _Templates]
    device: tuple[str, ...] = HOST_LABELS
    words: dict[str, str] = {}  # noqa: RUF012
    value: _Templates = ()
    beside: bool = False
    true_at: int = 1
    enable: str = ""
    off_by_default: dict[str, tuple[str, ...]] = {}  # noqa: RUF012


class Named(NamedTuple):
    """A series in the terms of the path rules."""

    program: str
    device: str | None
    target: Target
    tags: Labels
    text: str | None
    """The reading, if a label holds it."""
    true_at: int = 1


@cache
def built_in_exporters() -> tuple[Exporter, ...]:
    return tuple(map(Exporter.model_validate, packaged_yaml("fabricscope.ingest.readers.metrics", "exporters.yaml")))


class Exporters:
    def __init__(self, extra: Sequence[PathRule]) -> None:
        rules = (*extra, *built_in_rules())
        self._counters = [plain(rule.path) for rule in rules if not rule.path.startswith("/")]
        self._find = lru_cache(_REMEMBERED)(PathMap(extra).find)
        gnmi = GnmiNames(rules)
        self._guesses = lru_cache(_REMEMBERED)(gnmi.guesses)
        self.place_labels = tuple(dict.fromkeys(["source", *_place_labels(), *gnmi.keys]))
        """The labels that say where a series is from. Those of devices come first."""
        self._entries = lru_cache(_REMEMBERED)(self._entries_for)

    def wants(self, metric: str) -> Literal["all", "streamed"] | None:
        """Which series of a metric may have a rule: all, or only those with the label `source` of a gNMI collector."""
        guesses = self._guesses(metric)
        if self._entries(metric) or any(guess.whole for guess in guesses):
            return "all"
        return "streamed" if guesses else None

    def name(self, labels: Labels) -> Named | None:
        return self._by_entry(labels, beside=False) or self._by_gnmi_path(labels)

    def name_beside(self, labels: Labels) -> Named | None:
        """A second reading, which one of its labels holds."""
        return self._by_entry(labels, beside=True)

    def _by_entry(self, labels: Labels, beside: bool) -> Named | None:
        for exporter, groups in self._entries(labels["__name__"]):
            if exporter.beside is not beside:
                continue
            fields = {name: text for name, text in labels.items() if text} | groups
            tags = {tag: text for tag, templates in exporter.tags.items() if (text := _first(templates, fields))}
            value = _first(exporter.value, fields)
            for path in _filled(exporter.path, fields) if value or not exporter.value else ():
                if target := self._find(path, tuple(tags)):
                    device = next(filter(None, map(labels.get, exporter.device)), None)
                    return Named(exporter.program, device, target, tags, value, exporter.true_at)
        return None

    def _by_gnmi_path(self, labels: Labels) -> Named | None:
        for guess in self._guesses(labels["__name__"]):
            if guess.whole or "source" in labels:
                path = guess.path if guess.whole else full_path(labels.get("path", ""), guess.path)
                if target := self._find(path, names := tag_names(tuple(labels), guess.keys)):
                    tags = dict(zip(names, labels.values(), strict=True))
                    # With strings-as-labels, gnmic gives a text as the label of its leaf's name.
                    return Named(GNMI, labels.get("source"), target, tags, labels.get(path.rpartition("/")[2]))
        return None

    def _entries_for(self, metric: str) -> list[tuple[Exporter, dict[str, str]]]:
        found = []
        for exporter in built_in_exporters():
            if match := exporter.metrics.fullmatch(metric):
                groups = {
                    name: "_".join(exporter.words.get(word, word) for word in text.split("_"))
                    for name, text in match.groupdict().items()
                    if text
                }
                if any(self._may_have_rule(path, groups) for path in exporter.path):
                    found.append((exporter, groups))
        return found

    def _may_have_rule(self, template: str, groups: Labels) -> bool:
        """The rest of the path may depend on labels."""
        known, label, _ = _FIELD.sub(lambda field: groups.get(field[1], "\0"), template).partition("\0")
        if label:
            return any(counter.startswith(plain(known)) for counter in self._counters)
        target = self._find(known, ("port", "queue", "gpu"))
        return target is not None and not target.rule.path.startswith("/")


def _place_labels() -> Iterator[str]:
    for exporter in built_in_exporters():
        yield from exporter.device
    for exporter in built_in_exporters():
        fields = _FIELD.findall("".join(exporter.tags.get("port") or exporter.tags["gpu"]))
        yield from (name for name in fields if name not in exporter.metrics.groupindex)


def _filled(templates: Sequence[str], fields: Labels) -> Iterator[str]:
    for template in templates:
        try:
            yield template.format_map(fields)
        except KeyError:
            continue


def _first(templates: Sequence[str], fields: Labels) -> str | None:
    return next(_filled(templates, fields), None)
