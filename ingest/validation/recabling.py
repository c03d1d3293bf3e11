"""Rows of `links` only ever add up. This works out those that turn the published cabling into another."""

from contextlib import closing
from dataclasses import dataclass

import polars as pl

from fabricscope.ingest.kafka.base import Partition, Transport
from fabricscope.ingest.validation.conflicts import cabling_conflict
from fabricscope.ingest.wire import Topics, decode
from fabricscope.model.errors import InputError
from fabricscope.model.tables import LINKS
from fabricscope.model.topology import link_ends, links_in_place

_POLL_S = 0.2
_ENDS = "ends"


@dataclass(frozen=True)
class Recabling:
    rows: pl.DataFrame
    """To publish."""
    added: int
    removed: int

    @classmethod
    def between(cls, published: pl.DataFrame, given: pl.DataFrame, now_ns: int) -> "Recabling":
        """A link is the same whichever end comes first. Times that `given` states are left as they are."""
        given, published = (LINKS.complete(one).with_columns(link_ends().alias(_ENDS)) for one in (given, published))
        before, after = links_in_place(published, now_ns), links_in_place(given, now_ns)
        removed = before.join(after, on=_ENDS, how="anti").with_columns(valid_to_ns=pl.lit(now_ns, pl.Int64))
        dated = pl.col("valid_from_ns").is_not_null()
        kept = before.select(*LINKS.keys, _ENDS).join(given.remove(dated).drop(LINKS.keys), on=_ENDS)
        new = given.remove(dated).join(before, on=_ENDS, how="anti", maintain_order="left")
        if published.height:
            # A key of its own, since a link that was once removed stays so under its old one.
            new = new.with_columns(valid_from_ns=pl.when(pl.col("valid_to_ns").is_null()).then(pl.lit(now_ns)))
        rows = pl.concat(LINKS.complete(one) for one in (removed, kept, given.filter(dated), new))
        return cls(rows, after.join(before, on=_ENDS, how="anti")[_ENDS].n_unique(), removed[_ENDS].n_unique())


def refuse_second_peers(published: pl.DataFrame, given: pl.DataFrame) -> None:
    """An alert names the port to shut by the cabling, so a wrong link must not come in unasked."""
    if conflict := cabling_conflict({"the published links": published, "the input": given}):
        raise InputError(
            f"{conflict}, so nothing was sent. After recabling, send the whole fabric with --replace-links. "
            "Give another fabric a kafka.topic_prefix of its own"
        )


def published_links(transport: Transport, topics: Topics) -> pl.DataFrame:
    """As a new store would have them."""
    topic, frames = topics.of(LINKS), [LINKS.empty()]
    partitions = [Partition(topic, number) for number in range(topics.ensure(transport)[topic])]
    with closing(transport.reader()) as reader:
        for partition in partitions:
            reader.seek(partition, 0)
        # Asking again each time is what raises if the log stops answering.
        while any(reader.positions()[one] < end for one, end in reader.end_offsets(partitions).items()):
            frames += [batch[LINKS.name] for batch in decode(LINKS, reader.poll(_POLL_S)).values()]
    return LINKS.merge_duplicates(pl.concat(frames))
