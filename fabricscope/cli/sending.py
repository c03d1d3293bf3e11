"""What `send` does: publishes files once, or follows them."""

import time
from collections import deque
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path

from fabricscope.cli.output import note, say
from fabricscope.cli.serving import stop_on_signal
from fabricscope.config import Config
from fabricscope.ingest.collectors.follow import sending
from fabricscope.ingest.collectors.follow.follower import Follower, check_paths
from fabricscope.ingest.collectors.follow.positions import Positions
from fabricscope.ingest.kafka.connect import connect
from fabricscope.ingest.readers import Inputs, open_inputs
from fabricscope.ingest.readers.names import Names
from fabricscope.ingest.readers.recorded_clocks import RecordedClocks
from fabricscope.ingest.readers.report import notes_on
from fabricscope.ingest.readers.time_range import period_of, within
from fabricscope.ingest.validation.conflicts import cabling_conflict
from fabricscope.ingest.validation.recabling import Recabling, published_links, refuse_second_peers
from fabricscope.ingest.wire import Publisher, Topics
from fabricscope.model.errors import InputError
from fabricscope.model.schema import Batch
from fabricscope.model.tables import DEVICES, EVENTS, LINKS, REJECTS
from fabricscope.model.text import plural, rows_by_table


def follow(
    paths: list[Path], kafka: str, settings: Config, topology: Path | None, replace_links: bool, positions: Path | None
) -> None:
    readers, topics = settings.readers, Topics(settings.kafka)
    check_paths(paths, readers)
    names, period = Names(readers.aliases), period_of(readers)
    if topology:
        of_no_path = readers.model_copy(
            update=dict.fromkeys(("device", "interface", "time"), ()) | dict.fromkeys(("from_time", "to_time"))
        )
        static = send([], kafka, settings.model_copy(update={"readers": of_no_path}), topology, replace_links)
        names.know(static.get(LINKS.name, LINKS.empty()), static.get(DEVICES.name))
    elif replace_links:
        raise InputError("--replace-links with --follow needs the links as --topology")

    def prepare(rows: Batch) -> Batch:
        rows = names.apply(within(rows, *period))
        if LINKS.name in rows:
            refuse_second_peers(published_links(transport, topics), rows[LINKS.name])
        return rows

    with ExitStack() as stack:
        transport = stack.enter_context(closing(connect(kafka, settings.kafka)))
        publisher = stack.enter_context(closing(Publisher(transport, settings.kafka)))
        sent_so_far = Positions(positions, transport.topic_id(topics.of(EVENTS)))
        follower = stack.enter_context(closing(Follower(paths, readers, sent_so_far)))
        stop = stack.enter_context(stop_on_signal())
        note(f"Following {plural(len(paths), 'path')} into {kafka}.")
        sending.send(follower, publisher, prepare, stop)
    _sum_up(publisher.rows, kafka)


def send(paths: list[Path], kafka: str, settings: Config, topology: Path | None, replace_links: bool) -> Batch:
    """Returns the untimed tables."""
    opened = open_inputs(paths, topology, settings.readers, clocks=(clocks := RecordedClocks()))
    static, change = opened.static, None
    if replace_links:
        _require_whole_topology(opened)
    _require_agreement(opened)
    opened.settle_clocks()
    with (
        closing(connect(kafka, settings.kafka)) as transport,
        closing(Publisher(transport, settings.kafka)) as publisher,
    ):
        if LINKS.name in static:
            published = published_links(transport, Topics(settings.kafka))
            if replace_links:
                change = Recabling.between(published, static[LINKS.name], time.time_ns())
                static = static | {LINKS.name: change.rows}
            else:
                refuse_second_peers(published, static[LINKS.name])
        for batch in chain([static], opened.batches()):
            publisher.publish(batch)
        publisher.flush()
    for line in opened.notes + clocks.notes:
        note(line)
    _sum_up(publisher.rows, kafka)
    if change:
        say(f"Added {plural(change.added, 'link')} and removed {change.removed:,}.")
    return opened.static


def _sum_up(rows: dict[str, int], kafka: str) -> None:
    sent = dict(rows)
    if rejected := sent.pop(REJECTS.name, 0):
        note(f"Sent as rejects, each with its reason: {rejected:,}. The store's rejects table will have them.")
    say(f"Sent {plural(sum(sent.values()), 'row')} to {kafka}{': ' if sent else ''}{rows_by_table(sent)}.")


def _require_agreement(opened: Inputs) -> None:
    """What has been published cannot be taken back, so the inputs are read through and compared first."""
    if conflict := cabling_conflict({"the input": opened.static.get(LINKS.name, LINKS.empty())}, within_one=True):
        raise InputError(f"{conflict}, so nothing was sent. Take out the wrong link, or give it a valid_to_ns")
    deque(opened.batches(), maxlen=0)


def _require_whole_topology(opened: Inputs) -> None:
    """A link that could not be read would otherwise count as removed."""
    if LINKS.name not in opened.static:
        raise InputError("--replace-links: the inputs hold no links, so nothing was sent")
    for report in opened.reports:
        if report.rejected or report.broken_off or not report.rows.total():
            why = " ".join(notes_on([report]))
            raise InputError(f"--replace-links needs every file read whole, so nothing was sent. {why}")
