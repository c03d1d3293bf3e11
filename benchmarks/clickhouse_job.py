"""The rival of `benchmarks.clickhouse`: ClickHouse stores a capture, merges it, and applies one pause threshold.

    python clickhouse_job.py CAPTURE FOLDER [CODEC...]

It prints a line of JSON for each table and codec of its counters. It needs only the `chdb` package.
"""

import json
import sys
from pathlib import Path

from chdb.session import Session

SERIES = ("device", "port", "queue", "src", "dst", "job", "communicator", "op", "rank", "seq")
PAUSED = """
    SELECT DISTINCT device, port FROM (
        SELECT device, port, (max(pfc_rx_pause_ns) - min(pfc_rx_pause_ns)) / (max(ts_ns) - min(ts_ns)) AS paused
        FROM queues GROUP BY device, port, queue, intDiv(ts_ns, 20000000000) HAVING count() > 1
    ) WHERE paused > 0.5"""


def rows(session: Session, query: str) -> list[list[str]]:
    return [line.split("\t") for line in str(session.query(query, "TSVRaw")).splitlines()]


def store(session: Session, file: Path, codec: str) -> None:
    """Empty columns are left out, and only those with gaps are nullable. The footer says which, as its owner could."""
    source, name = f"file('{file}', Parquet)", file.stem
    gaps = f"""SELECT c.name, sum(c.statistics.null_count), any(num_rows) FROM file('{file}', ParquetMetadata)
               ARRAY JOIN row_groups AS g ARRAY JOIN g.columns AS c GROUP BY 1"""
    filled = {column: nulls != "0" for column, nulls, count in rows(session, gaps) if nulls != count}
    columns = {}
    for column, kind, *_ in (one for one in rows(session, f"DESCRIBE {source}") if one[0] in filled):
        kind = kind if filled[column] else kind.removeprefix("Nullable(").removesuffix(")")
        kind = f"LowCardinality({kind})" if "String" in kind else kind
        columns[column] = f"{kind} CODEC({codec if 'Int64' in kind else 'ZSTD(1)'})"
    order = ", ".join(column for column in (*SERIES, "ts_ns") if column in columns) or "tuple()"
    declared = ", ".join(f"`{column}` {kind}" for column, kind in columns.items())
    engine = f"MergeTree ORDER BY ({order}) SETTINGS allow_nullable_key = 1"
    session.query(f"CREATE OR REPLACE TABLE {name} ({declared}) ENGINE {engine}")
    session.query(f"INSERT INTO {name} SELECT {', '.join(f'`{column}`' for column in columns)} FROM {source}")
    session.query(f"OPTIMIZE TABLE {name} FINAL SETTINGS optimize_skip_merged_partitions = 1")
    parts = f"SELECT sum(rows), sum(bytes_on_disk) FROM system.parts WHERE active AND table = '{name}'"
    ((count, size),) = rows(session, parts)
    print(json.dumps({"table": name, "codec": codec, "rows": int(count), "bytes": int(size)}))


def main(capture: Path, folder: str, codecs: list[str]) -> None:
    with Session(folder) as session:
        for file in sorted(capture.glob("*.parquet")):
            for codec in codecs:
                store(session, file, codec)
        if (capture / "queues.parquet").exists():
            print(json.dumps({"paused": [":".join(port) for port in rows(session, PAUSED)]}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
