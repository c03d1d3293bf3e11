"""What to switch on in an exporter to get a signal. Their defaults leave out much of what the detectors need."""

from collections.abc import Collection, Iterator

from fabricscope.ingest.readers.metrics.paths import built_in_rules
from fabricscope.ingest.readers.prometheus.exporters import GNMI, built_in_exporters


def ways_to_get(signals: Collection[str], running: Collection[str]) -> list[tuple[str, str]]:
    """Programs that can give one of these, each with what to do. Those that are `running` are preferred."""
    ways: dict[str, str] = {}
    for signal in signals:
        for program, step in _ways(signal):
            ways.setdefault(program, step)
    return [way for way in ways.items() if way[0] in running] or list(ways.items())


def _ways(signal: str) -> Iterator[tuple[str, str]]:
    # Link-level pause is no stand-in for that of a priority.
    for rule in (rule for rule in built_in_rules() if rule.column == signal and rule.queue is None):
        if rule.path.startswith("/"):
            yield (
                GNMI,
                f"subscribe to {rule.path.replace('{port}', '*').replace('{queue}', '*')}, or your vendor's like",
            )
        origin, _, counter = rule.path.rpartition("/")
        for exporter in built_in_exporters():
            if exporter.enable and exporter.path[0].startswith(f"{origin}/"):
                yield exporter.program, exporter.enable.replace("{counter}", counter)
