"""The Delta properties that each table is given, and the Delta features that rule out writing to one."""

import json

from fabricscope.ingest.store.delta.checkpoints import CHECKPOINT_COMMITS
from fabricscope.ingest.store.delta.listing import Action, Listing
from fabricscope.model.schema import INTEGER, Table

_HOUSEKEEPING = {
    "delta.checkpointInterval": str(CHECKPOINT_COMMITS),
    "delta.logRetentionDuration": "interval 1 hours",
    "delta.deletedFileRetentionDuration": "interval 2 hours",
}
PROTOCOL = {"minReaderVersion": 1, "minWriterVersion": 2}
# Every table of our writer version has these, and they ask nothing of a writer until they are used.
_DORMANT = {"appendOnly", "invariants"}
_NAMED_FEATURES_VERSION = 7


def needed_properties(table: Table) -> dict[str, str]:
    """A table from an older release is given these."""
    samples = table.shape == "samples"
    ranged = [
        name
        for name, dtype in table.schema.items()
        if dtype == INTEGER and (not samples or name in (table.time, "interval_ns"))
    ]
    return {
        # A checkpoint then has each statistic in a column, which a new reader need not parse.
        "delta.checkpoint.writeStatsAsStruct": "true",
        # deltalake's Arrow reader expects a range of every column listed, and skips a file that lacks one.
        "delta.dataSkippingStatsColumns": ",".join(ranged),
    }


def initial_properties(table: Table) -> dict[str, str]:
    return _HOUSEKEEPING | needed_properties(table)


def upgraded(listing: Listing, schema: Action) -> Action | None:
    """The table's `metaData` with the columns of `schema` and the properties that it lacks. None if it lacks none."""
    stored, present = json.loads(listing.metadata["schemaString"]), listing.metadata.get("configuration") or {}
    names = {column["name"] for column in stored["fields"]}
    added = [column for column in schema["fields"] if column["name"] not in names]
    if (properties := present | needed_properties(listing.table)) == present and not added:
        return None
    grown = json.dumps(stored | {"fields": stored["fields"] + added})
    return listing.metadata | {"schemaString": grown, "configuration": properties}


def unkept_features(listing: Listing) -> list[str]:
    """What the table asks of its writers that our commits would break."""
    version = listing.protocol.get("minWriterVersion") or 0
    features = sorted(set(listing.protocol.get("writerFeatures") or ()) - _DORMANT)
    if version > PROTOCOL["minWriterVersion"] and version != _NAMED_FEATURES_VERSION:
        features.append(f"writer version {version}")
    if str((listing.metadata.get("configuration") or {}).get("delta.appendOnly")).lower() == "true":
        features.append("appendOnly")
    columns = json.loads(listing.metadata.get("schemaString", "{}")).get("fields", ())
    if any("delta.invariants" in column.get("metadata", ()) or not column["nullable"] for column in columns):
        features.append("invariants")
    return features
