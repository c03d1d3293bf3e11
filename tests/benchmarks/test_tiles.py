from dataclasses import replace

import polars as pl

import fabricscope
from benchmarks.tiles import Tiles, misdiagnoses
from fabricscope.ingest.validation.rows import conform
from fabricscope.model.schema import concat
from fabricscope.model.tables import PORTS, QUEUES, TABLES
from fabricscope.model.units import SECOND


def test_tiles_are_valid_telemetry_in_which_the_faults_are_found(tmp_path):
    tiles = Tiles(ports=2048, polls=12, faults=["pause_storm", "link_down"], interval_ns=SECOND)
    capture = concat([tiles.static, *tiles])
    assert capture["queues"].height == 2048 * 12
    for name, rows in capture.items():
        checked = conform(TABLES[name], rows, name, 1)
        assert list(checked) == [name]
        assert checked[name].select(TABLES[name].keys).n_unique() == rows.height
        rows.write_parquet(tmp_path / f"{name}.parquet")
    for table in (QUEUES, PORTS):
        fell = pl.col(table.names("counter")).diff().over(table.series_keys) < 0
        assert capture[table.name].filter(pl.any_horizontal(fell)).is_empty()

    incidents = fabricscope.analyze(tmp_path).incidents
    assert misdiagnoses(incidents, tiles.truth) == []
    storm, link = tiles.truth
    assert misdiagnoses(incidents, [replace(storm, device="t3-host0"), link]) == [
        "pause_storm at t3-host0 was named 0 times",
        f"pause_storm at {storm.device}:{storm.port} was not injected",
    ]
