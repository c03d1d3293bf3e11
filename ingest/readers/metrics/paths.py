"""Finds the rule for a counter, from as much of its path as the collector kept and the tags that came with it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from fabricscope.ingest.readers.settings import Aliases, PathRule
from fabricscope.model.schema import Column, Table
from fabricscope.model.settings import packaged_yaml
from fabricscope.model.tables import TABLES

_ELEMENT = re.compile(r"(?:[^/\[]|\[(?:[^\]\\]|\\.)*\])+")
_KEY = re.compile(r"\[([^=\]]+)=((?:[^\]\\]|\\.)*)\]")
# With one of these, a bare `in_octets` belongs to something below the port.
_DEEPER_KEYS = ("index", "subinterface_index", "priority", "queue_number", "queue_name", "neighbor_address")
# What lists of PHYs, lanes and the like are keyed by.
_INSTANCE_KEYS = ("index", "id", "name", "number", "lane")
_MULTICAST_FROM = 8
_QUEUE_NAME = re.compile(
    r"(?:.*\d[-:_]|.*:)??(?:(?P<multicast>mc|multicast)|uc|unicast|all|q|queue|txq|tc|pg|pfc|prio|priority)?"
    r"[-_ ]?(?P<number>[0-9]{1,3})",
    re.IGNORECASE,
)

Element = tuple[str, dict[str, str]]


@dataclass(frozen=True, slots=True)
class Target:
    """What to do with the values of one path."""

    rule: PathRule
    rank: int
    """Lower is better, where several rules fill one column."""
    table: Table
    column: Column
    port_tag: str
    """Or the GPU's."""
    queue_tag: str | None
    queue: int | None
    instance_tags: tuple[str, ...] = ()
    """Those that tell apart several instances of the counter on one port."""


def split_path(path: str) -> list[Element]:
    """Names and keys. Key values may hold slashes; origins and module prefixes are dropped."""
    elements = []
    for element in _ELEMENT.findall(path):
        name = element.partition("[")[0].rpartition(":")[2]
        if name:
            elements.append((name, {key: re.sub(r"\\(.)", r"\1", value) for key, value in _KEY.findall(element)}))
    return elements


def plain(name: str) -> str:
    return name.lower().replace("-", "_")


def queue_number(name: str, aliases: Aliases) -> int | None:
    if name in aliases.queues:
        return aliases.queues[name]
    match = _QUEUE_NAME.fullmatch(name[:100])
    if match is None:
        return None
    number = int(match["number"])
    return number + _MULTICAST_FROM if match["multicast"] and number < _MULTICAST_FROM else number


@cache
def built_in_rules() -> tuple[PathRule, ...]:
    groups = packaged_yaml(__package__, "paths.yaml")
    return tuple(
        PathRule(path=f"{group['under']}/{leaf}", **({"column": rule} if isinstance(rule, str) else rule))
        for source in groups.values()
        for group in source
        for leaf, rule in group.items()
        if leaf != "under"
    )


class PathMap:
    def __init__(self, extra: Sequence[PathRule] = ()) -> None:
        self._rules = (*extra, *built_in_rules())
        self._by_leaf: dict[str, list[tuple[int, list[Element]]]] = {}
        self._by_name: dict[str, int] = {}
        for rank, rule in enumerate(self._rules):
            if rule.path.startswith("/") and (elements := split_path(rule.path)):
                self._by_leaf.setdefault(plain(elements[-1][0]), []).append((rank, elements))
            else:
                self._by_name.setdefault(plain(rule.path), rank)

    def find(self, path: str, tags: Sequence[str]) -> Target | None:
        named = {_plain_tag(tag): tag for tag in reversed(tags)}
        return self._find_name(plain(path), named) or self._find_path(path, named)

    def _find_name(self, name: str, tags: dict[str, str]) -> Target | None:
        port = next((tags[tag] for tag in ("port", "gpu", "interface_name", "interface", "name") if tag in tags), None)
        spellings: list[tuple[str, int | None]] = [(name, None)]
        spellings += [
            (f"{name[: n.start()]}{{queue}}{name[n.end() :]}", int(n[0])) for n in re.finditer(r"\d{1,3}", name)
        ]
        for spelling, queue in spellings:
            if port and spelling in self._by_name:
                return self._target(self._by_name[spelling], port, tags.get("queue"), queue)
        return None

    def _find_path(self, path: str, tags: dict[str, str]) -> Target | None:
        names = [plain(name) for name, _ in split_path(path)]
        candidates = self._by_leaf.get(names[-1], []) if names else []
        exact = [(rank, rule) for rank, rule in candidates if [plain(name) for name, _ in rule] == names]
        for rank, rule in exact or [candidate for candidate in candidates if _within(names, candidate[1])]:
            found = dict(_tags_for(rule, tags))
            if not found:
                found = {"{port}": next((tags[tag] for tag in ("interface_name", "name") if tag in tags), None)}
            deeper = not exact and "{queue}" not in found and any(key in tags for key in _DEEPER_KEYS)
            if (port := found.get("{port}")) and all(found.values()) and not deeper:
                target = self._target(rank, port, found.get("{queue}"), None)
                instance_tags = tuple(tag for tag in _instance_tags(rule, tags) if tag not in found.values())
                return target and replace(target, instance_tags=instance_tags)
        return None

    def _target(self, rank: int, port_tag: str, queue_tag: str | None, queue: int | None) -> Target | None:
        rule = self._rules[rank]
        table_name, column_name = rule.column.split(".")
        table, queue = TABLES[table_name], rule.queue if queue is None else queue
        column = next(column for column in table.columns if column.name == column_name)
        if "queue" not in table.keys:
            return Target(rule, rank, table, column, port_tag, None, None)
        if queue is None and queue_tag is None:
            return None
        return Target(rule, rank, table, column, port_tag, queue_tag if queue is None else None, queue)


def _plain_tag(tag: str) -> str:
    """Telegraf writes a repeated key with its path in front: `/qos/.../queue/name` is `queue_name`."""
    return plain("_".join(name for name, _ in split_path(tag)[-2:]))


def _within(names: list[str], rule: list[Element]) -> bool:
    """Collectors and vendors leave elements out, but never add or reorder them."""
    remaining = (plain(name) for name, _ in rule)
    return all(name in remaining for name in names)


def _instance_tags(rule: list[Element], tags: dict[str, str]) -> Iterator[str]:
    """The keys of lists on the way to the leaf that the rule gives no meaning."""
    lists = [plain(name) for name, keys in rule[:-1] if not keys]
    spellings = {"index", "lane", *(f"{name}_{key}" for name in lists for key in _INSTANCE_KEYS)}
    return (tag for spelling, tag in tags.items() if spelling in spellings)


def _tags_for(rule: list[Element], tags: dict[str, str]) -> Iterator[tuple[str, str | None]]:
    """For `{port}` and `{queue}`, the tag that holds it. A bare key name belongs to the outermost list."""
    taken = set()
    for name, keys in rule:
        for key, placeholder in keys.items():
            spellings = (plain(f"{name}_{key}"), plain(key))
            tag = next((tags[each] for each in spellings if each in tags and each not in taken), None)
            taken.add(plain(key))
            yield placeholder, tag
