"""Our own tables in files and folders, as programs write them and as people save them."""

import bz2
import gzip
import lzma
import os
import random
import threading
from itertools import pairwise

import polars as pl
import pytest
import zstandard

from fabricscope.ingest.readers import open_inputs, read_table, source
from fabricscope.ingest.readers.merge import TimeMerge
from fabricscope.model.errors import InputError
from fabricscope.model.tables import COLLECTIVES, QUEUES
from tests.readers import examples
from tests.readers.harness import SECOND, T0, read, write

TABLES = {
    "links": "a_device,a_port,b_device,b_port,speed_gbps\nhöst0,p1,leaf0,p1,1600\nleaf0,1/1,spine0,p1,12.5\n",
    "queues": f"ts_ns,device,port,queue,tx_bytes\n{T0},leaf0,p1,3,1234\n{T0 + SECOND},leaf0,p1,3,\n",
    "collectives": "job,communicator,op,seq,rank,start_ns,duration_ns\n"
    f"j,,compute,0,0,{T0},1500\nj,dp,send,0,1,{T0},7\n",
    "demand": "src,dst,gbps\na,b,0.25\nb,a,1250\n",
}


def header(change):
    return lambda text: change(text.partition("\n")[0]) + "\n" + text.partition("\n")[2]


def cells(change):
    return lambda text: "".join(",".join(map(change, line.split(","))) + "\n" for line in text.splitlines())


def markdown(text):
    first, *rest = (f"| {line.replace(',', ' | ')} |" for line in text.splitlines())
    return "\n".join(["```", first, "|---|---|", *rest, "```"])


SAVED = {
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: "sep=;\n" + text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "markdown": markdown,
    "upper case": header(str.upper),
    "titles in words": header(lambda line: line.replace("_", " ").title()),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "utf-16, big end first": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "decomposed accents": lambda text: text.replace("ö", "o\u0308"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last newline": str.rstrip,
    "title": lambda text: f"Export of 1 January, hall 2\n\n{text}",
    "blank rows": lambda text: text.replace("\n", "\n\n,,\n# checked\n"),
    "header repeated": lambda text: text + text.partition("\n")[0],
    "quoted": cells(lambda cell: f'"{cell}"'),
    "padded": cells(lambda cell: f" {cell}\u00a0"),
    "trailing separators": lambda text: text.replace("\n", ",\n"),
    "n/a": cells(lambda cell: cell or "N/A"),
    "thousands": cells(lambda cell: f'"{int(cell):,}"' if cell.isdigit() else cell),
    "exponents": cells(lambda cell: f"{int(cell):.3e}" if len(cell) == 4 and cell.isdigit() else cell),
    "seconds": lambda text: text.replace("000000000,", ","),
    "milliseconds": lambda text: text.replace("000000000,", "000,"),
    "microseconds": lambda text: text.replace("000000000,", "000000,"),
    "iso": lambda text: text.replace(str(T0), "2026-01-01T01:00:00+01:00"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd": lambda text: zstandard.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.mark.parametrize("how", SAVED)
def test_saved_variants_read_the_same(tmp_path, how):
    for name, text in TABLES.items():
        write(tmp_path, f"clean/{name}.csv", text)
        write(tmp_path, f"saved/{name}.csv", SAVED[how](text))
    clean, saved = read(tmp_path / "clean"), read(tmp_path / "saved")
    assert {name: frame.height for name, frame in clean.tables.items()} == dict.fromkeys(TABLES, 2)
    assert {name: frame.rows() for name, frame in saved.tables.items()} == {
        n: f.rows() for n, f in clean.tables.items()
    }


@pytest.mark.parametrize("name", TABLES)
def test_every_container_holds_the_same_rows_under_any_name(tmp_path, name):
    frame = read(write(tmp_path, "a.txt", TABLES[name]))[name]
    frame.write_parquet(tmp_path / "b[1].pq")
    frame.write_ndjson(tmp_path / f"{name}.jsonl")
    frame.write_ndjson(tmp_path / "c")
    frame.write_json(tmp_path / "d")
    for file in tmp_path.iterdir():
        assert read(file)[name].equals(frame), file


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("src;dst;gbps\na;b;1,250\n", r"demand.csv, line 2: gbps 1,250 could be 1.250 or 1250; give --decimal-mark"),
        ("src,dst,gbps\na,b,1\na,c,1,250\n", "line 3: the row has 4 cells and the header 3"),
        ('src,dst,gbps\na,b,1\n"a,c,1\nb,c,2\n"d,e,1\n', r"line 3: a quote is not closed \(1 more"),
        ("src,dst,gbps\na,b,1\nb,c,#REF!\n", "line 3: gbps is not a number"),
        ("gbps,src,dst\n1,a,b\n#REF!,b,c\n", "line 3: gbps is not a number"),
        ("src,dst,gbps\na,b,1\nb,c", "line 3: the row has 2 cells and the header 3"),
        ("title\nsource,dst,gbps\na,b,1\n", "line 2: demand needs a column src; found source, dst, gbps"),
        ("src,dst,gbps,Gbps\na,b,1,2\n", "two columns are called gbps"),
        ("src,dst,gbps\n", "no rows were read"),
        ("", "it is empty"),
        (b"PK\x03\x04 a workbook", "save the sheet as CSV"),
        (b"PAR1 cut short", "damaged or incomplete"),
        (TABLES["links"], "it holds no demand"),
    ],
)
def test_what_cannot_be_trusted_is_refused_with_its_place(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_table(write(tmp_path, "demand.csv", content), "demand")


def test_the_decimal_mark_can_be_given(tmp_path):
    file = write(tmp_path, "demand.csv", "src;dst;gbps\na;b;1,250\n")
    assert [read(file, decimal_mark=mark).one("demand", "gbps") for mark in ",."] == [1.25, 1250]


def test_a_speed_may_carry_its_own_unit_and_no_other(tmp_path):
    result = read(write(tmp_path, "demand.csv", "src,dst,gbps\na,b,400G\nb,a,25 Gb/s\na,c,400 GB/s\n"))
    assert (result["demand"]["gbps"].to_list(), result.one("rejects", "position")) == ([400, 25], "4")


def test_a_capture_skips_its_truth_and_notes_strangers(tmp_path):
    write(tmp_path, "links.csv", examples.LINKS)
    write(tmp_path, "queues.csv.gz", gzip.compress(f"{examples.QUEUES}{T0},leaf0,p1,3,-1\n".encode()))
    write(tmp_path, "ports.csv", "ts_ns,device,port\n")
    for name in ("truth.json", "case.json", "flows.csv", "older/queues.csv", "store/queues/_delta_log/0", "store/x"):
        write(tmp_path, name, examples.QUEUES)
    write(tmp_path, "notes.txt", "Rebooted leaf0 at noon.\n")
    write(tmp_path, "other.json", {"a": 1})
    result = read(tmp_path)
    assert {name: frame.height for name, frame in result.tables.items()} == {"links": 2, "rejects": 1, "queues": 2}
    assert "notes.txt and 1 more: Passed over" in result.notes
    assert "1 rejected; the first at line 4: tx_bytes is negative" in result.notes


def test_nothing_to_read_is_an_error(tmp_path):
    for path, message in ((tmp_path / "gone", "no such file"), (tmp_path, "holds no telemetry")):
        with pytest.raises(InputError, match=message):
            read(path)
    pl.DataFrame({"ts_ns": [-1], "device": "a", "port": "p", "queue": 3}).write_parquet(tmp_path / "queues.parquet")
    with pytest.raises(InputError, match="no rows were read as Parquet: row 1: ts_ns is before 1970"):
        read(tmp_path)


def test_a_given_topology_replaces_the_links(tmp_path):
    write(tmp_path, "capture/links.csv", examples.LINKS)
    other = write(tmp_path, "cabling.dot", 'graph G {\n"a":"p" -- "b":"q"\n}')
    assert read(tmp_path / "capture", topology=other).ends == [("a", "p", "b", "q")]
    with pytest.raises(InputError, match="holds no links"):
        read(tmp_path / "capture", topology=write(tmp_path, "q.csv", examples.QUEUES))


def queue_rows(times):
    return "ts_ns,device,port,queue\n" + "".join(f"{ts},a,p,3\n" for ts in times)


@pytest.mark.parametrize(("start", "end"), [(0, 2 * SECOND), (SECOND, SECOND + SECOND // 10)])
def test_a_simulations_times_stay_nanoseconds_though_they_could_be_seconds(tmp_path, start, end):
    times = list(range(start, end, SECOND // 100))
    assert read(write(tmp_path, "queues.csv", queue_rows(times)))["queues"]["ts_ns"].to_list() == times


def test_an_absurd_time_among_dates_is_rejected(tmp_path):
    result = read(write(tmp_path, "queues.csv", queue_rows([*range(1767225600, 1767225610), 163114634854])))
    assert (result["queues"]["ts_ns"].max(), result.one("rejects", "position")) == (T0 + 9 * SECOND, "12")


def test_lines_keep_their_numbers_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_BLOCK_BYTES", 101)
    result = read(write(tmp_path, "queues.csv", queue_rows([*range(T0, T0 + 30), "x"]).replace("\n", "\r\n")))
    assert (result["queues"].height, result.one("rejects", "position")) == (30, "32")


def test_a_pipe_is_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_text, args=(examples.QUEUES,))
    writer.start()
    assert read(pipe)["queues"].height == 2
    writer.join()


def samples(devices, times):
    keys = [(T0 + t * SECOND, f"d{d}", "p", 3, t) for d in range(devices) for t in range(times)]
    return QUEUES.complete(pl.DataFrame(keys, ["ts_ns", "device", "port", "queue", "tx_bytes"], orient="row"))


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("order", ["time", "device", "shuffled"])
def test_batches_rise_in_time_and_stay_small(order, deferred):
    rows = samples(20, 100)
    rows = {"time": rows.sort("ts_ns"), "device": rows, "shuffled": rows.sample(fraction=1, shuffle=True, seed=1)}[
        order
    ]
    merge = TimeMerge(batch_rows=320)
    for part in rows.iter_slices(250):
        if deferred:
            merge.defer(part["ts_ns"].min(), lambda part=part: {"queues": part})
        else:
            merge.add({"queues": part})
    batches = [batch["queues"] for batch in merge.batches()]
    assert pl.concat(batches).sort("ts_ns", "device").equals(rows.sort("ts_ns", "device"))
    assert all(a["ts_ns"].max() < b["ts_ns"].min() for a, b in pairwise(batches))
    assert max(batch.height for batch in batches) <= 420


def test_sorted_parquet_is_read_only_as_far_as_needed(tmp_path):
    loaded, merge = [], TimeMerge(batch_rows=200)
    for part in samples(20, 100).sort("ts_ns").iter_slices(200):
        merge.defer(part["ts_ns"].min(), lambda part=part: loaded.append(1) or {"queues": part})
    next(merge.batches())
    assert len(loaded) == 1


def test_collectives_come_when_they_end_and_untimed_ones_last(tmp_path):
    spans = [(None, 5), (T0, 90 * SECOND), (T0 + SECOND, None), (T0 + 2 * SECOND, 1)]
    rows = [
        {"job": "j", "op": "send", "seq": n, "rank": 0, "start_ns": s, "duration_ns": d}
        for n, (s, d) in enumerate(spans)
    ]
    random.Random(0).shuffle(rows)
    COLLECTIVES.complete(pl.DataFrame(rows)).write_parquet(tmp_path / "collectives.parquet")
    assert [batch["collectives"]["seq"].to_list() for batch in open_inputs([tmp_path]).batches()] == [[2, 3, 1], [0]]


def test_opening_text_reports_its_progress_in_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_BLOCK_BYTES", 100_000)
    rows = "".join(f"{T0 + n},a,b,5\n" for n in range(20_000))
    size, seen = write(tmp_path, "probes.csv", f"ts_ns,src,dst,rtt_ns\n{rows}").stat().st_size, []
    open_inputs([tmp_path], progress=lambda done, total: seen.append((done, total)))
    assert seen == [(done, size) for done in [*range(100_000, size, 100_000), size]]


def test_links_under_other_titles_are_refused_with_the_right_ones(tmp_path):
    path = tmp_path / "links.csv"
    path.write_text("device,port,peer_device,peer_port\nhost0,p1,leaf0,p1\n")
    for paths, topology in (([path], None), ([], path)):
        with pytest.raises(InputError, match="links needs a column a_device and a_port and b_device and b_port"):
            open_inputs(paths, topology=topology)
