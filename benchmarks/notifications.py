"""Our counters as the notifications that gnmic writes to Kafka under deploy/gnmic.yaml."""

import json

import polars as pl

from fabricscope.ingest.collectors.gnmic_events import Subscription, spelled


def encode_notifications(subscription: Subscription, rows: pl.DataFrame) -> pl.DataFrame:
    """`key`, `ts_ns` and `message`, as gnmic's Kafka output writes them with `encoding: proto` and `insert-key`.

    A message is one notification, here of one port or queue, with an event for each leaf. Names need no escaping.
    """
    source = pl.col("device") + ":9339"
    tags = {tag: pl.col(column) for tag, column in subscription.tags.items()}
    tags |= {"source": source, "subscription-name": pl.lit(subscription.name)}
    written = pl.concat_str((pl.format(f'"{tag}":"{{}}"', value) for tag, value in sorted(tags.items())), separator=",")
    start = [pl.lit(f'{{"name":"{subscription.name}","timestamp":'), pl.col("ts_ns"), pl.lit(',"tags":{'), written]
    events = [
        pl.concat_str(*start, pl.lit(f'}},"values":{{"{path}":'), _typed(column), pl.lit("}}"))
        for column, path in subscription.paths.items()
    ]
    return rows.filter(pl.any_horizontal(pl.col(list(subscription.paths)).is_not_null())).select(
        key=source + f"_{subscription.name}",
        ts_ns="ts_ns",
        message=pl.format("[{}]", pl.concat_str(events, separator=",", ignore_nulls=True)).cast(pl.Binary),
    )


def _typed(column: str) -> pl.Expr:
    """Protobuf has typed values, so integers are bare."""
    value = pl.col(column)
    if column in ("up", "speed_gbps"):
        return value.map_elements(lambda one: json.dumps(spelled(column, one)), pl.String)
    return value // 1000 if column.endswith("_pause_ns") else value
