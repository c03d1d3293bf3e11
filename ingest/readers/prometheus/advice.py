"""What to switch on in an exporter to get a signal. Their defaults leave out much of what the detectors need."""

from collections.abc import Collection, Iterator

from fabricscope.ingest.readers.metrics.paths import built_in_rules
from fabricscope.ingest.readers.prometheus.exporters import GNMI, built_in_exporters
from fabricscope.model.tables import TABLES


def ways_to_get(signals: Collection[str], running: Collection[str]) -> list[tuple[str, str]]:
    """Programs that can give one of these, each with what to do. Those that are `running` are preferred."""
    ways: dict[str, str] = {}
    for signal in signals:
        for program, step in _ways(signal):
            ways.setdefault(program, step)
    return [way for way in ways.items() if way[0] in running] or list(ways.items())


def left_off(signals: Collection[str], running: Collection[str]) -> Iterator[tuple[str, str, str]]:
    """A program, what to do, and the detector that would then see more."""
    columns = {rule.path: rule.column for rule in built_in_rules()}
    for exporter in (each for each in built_in_exporters() if each.program in running):
        for detector, counters in exporter.off_by_default.items():
            for counter in counters:
                if columns[exporter.path[0].format(counter=counter)] not in signals:
                    yield exporter.program, exporter.enable.format(counter=counter), detector


def _ways(signal: str) -> Iterator[tuple[str, str]]:
    table, _, column = signal.partition(".")
    is_key = table in TABLES and column in TABLES[table].keys
    for rule in built_in_rules():
        # Any of a table's columns brings its keys. Link-level pause is no stand-in for that of a priority.
        if not rule.column.startswith(f"{table}.") or not (is_key or rule.column == signal) or rule.queue:
            continue
        if rule.path.startswith("/"):
            yield (
                GNMI,
                f"subscribe to {rule.path.replace('{port}', '*').replace('{queue}', '*')}, or your vendor's like",
            )
        origin, _, counter = rule.path.rpartition("/")
        for exporter in built_in_exporters():
            if exporter.enable and exporter.path[0].startswith(f"{origin}/"):
                yield exporter.program, "run it" if is_key else exporter.enable.format(counter=counter)
