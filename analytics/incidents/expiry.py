"""Messages that Kafka dropped unread, as an incident: the history has a hole, and anything may have happened in it."""

import hashlib

from fabricscope.ingest.wire.digest import Loss
from fabricscope.model.incident import Evidence, Incident, Root
from fabricscope.model.text import sql_literal


def expiry_incident(loss: Loss, diagnosed_ns: int) -> Incident:
    """It is over by the time it is known. Measurement the same loss again gives the same id."""
    key, count = ("expired", loss.partition, str(loss.first_offset)), loss.next_offset - loss.first_offset
    end_ns = loss.before_ns or diagnosed_ns
    return Incident(
        id=hashlib.sha256("\0".join(key).encode()).hexdigest()[:12],
        key=key,
        kind="telemetry_gap",
        severity="warn",
        layer="telemetry",
        state="resolved",
        root=Root(),
        start_ns=min(loss.after_ns or diagnosed_ns, end_ns),
        end_ns=end_ns,
        detected_ns=end_ns,
        last_seen_ns=end_ns,
        updated_ns=end_ns,
        summary=f"Kafka dropped offsets {loss.first_offset:,} to {loss.next_offset - 1:,} of {loss.partition} unread.",
        action="The rows are stored, but were not diagnosed: run `fabricscope analyze` on the store, with --from."
        if loss.stored
        else "Send that time again if the source still has it. Raise the topic's retention, or add workers.",
        evidence=(Evidence(what="messages lost", value=count, unit="count", normal=0),),
        sql="" if loss.stored else f"FROM rejects WHERE source = {sql_literal(loss.partition)}",
    )
