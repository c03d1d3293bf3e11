import sys

import pytest

from fabricscope.analytics.sql.limited import Limits, run_limited
from fabricscope.model.errors import InputError


def test_rows_are_limited_and_exact(known):
    result = run_limited(
        known.path,
        "SELECT ts_ns, sum(tx_bytes) AS a, 'é;' AS a FROM queues GROUP BY 1 ORDER BY 1; -- end",
        Limits(rows=3),
    )
    assert result.cut_short
    assert result.rows.width == 3
    assert result.rows["ts_ns"].to_list() == [known.time_range("queues")[0] + n * 10**9 for n in range(3)]


@pytest.mark.parametrize(
    ("query", "limits", "message"),
    [
        ("SELECT 1; DROP VIEW queues", Limits(), "only reads"),
        ("SELECT repeat('x', 2000000)", Limits(result_bytes=10**6), "larger than 1 MB"),
        ("SELECT sum(hash(range)) FROM range(1000000000000)", Limits(seconds=1), "stopped after 1 s"),
        pytest.param(
            "SELECT len(repeat('x', 900000000 + range::INT)) FROM range(1)",
            Limits(memory_bytes=600_000_000),
            "more than 600 MB",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a child's memory"),
        ),
    ],
)
def test_each_limit_holds(known, query, limits, message):
    with pytest.raises(InputError, match=message):
        run_limited(known.path, query, limits)


def test_no_file_can_be_read(known, tmp_path):
    (tmp_path / "private.csv").write_text("a\n1\n")
    with pytest.raises(InputError, match="opens no file"):
        run_limited(known.path, f"FROM '{tmp_path}/private.csv'", Limits())
