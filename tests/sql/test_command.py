import csv
import io
import json
import signal
import threading
from decimal import Decimal

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from fabricscope.analytics.sql import connect
from fabricscope.cli.commands.sql import command
from fabricscope.cli.output import Format
from fabricscope.cli.sql_shell import Shell, completions, is_complete, print_result
from fabricscope.model.errors import InputError
from tests.environment import cli
from tests.sql.stores import ODD, at


@pytest.fixture
def sql(known, capsys):
    def run(query=None, output=Format.JSON, **options):
        command(query, known.path, output=output, **options)
        return capsys.readouterr().out

    return run


def test_as_a_user(known):
    done = cli("sql", "--store", known.path, "--format", "json", input="SELECT max(ts_ns) + 1 AS t FROM queues;")
    assert json.loads(done.stdout) == [{"t": at(60) + 1}]


def test_json_keeps_numbers_exact(sql):
    text = sql("""SELECT sum(9223372036854775807) AS huge, 12345678901234567890.123 AS exact, 'nan'::DOUBLE AS nan,
                  [1.5, NULL] AS list, {'a': 1::HUGEINT} AS nested, true AS a, 2 AS a, DATE '2026-01-02' AS day
                  FROM range(2)""")
    assert json.loads(text, parse_float=Decimal) == [
        {"huge": 2**64 - 2, "exact": Decimal("12345678901234567890.123"), "nan": None, "list": [Decimal("1.5"), None]}
        | {"nested": {"a": 1}, "a": True, "a_1": 2, "day": "2026-01-02"}
    ]


def test_times_keep_their_nanoseconds(sql):
    query = f"SELECT make_timestamp_ns({at(1)} + unnest([123456789, 5000, 0])) AS t; -- three"
    times = ["00:00:01.123456789", "00:00:01.000005", "00:00:01"]
    assert sql(query, Format.CSV).splitlines() == ["t", *(f"2026-01-01 {time}" for time in times)]
    assert json.loads(sql(query)) == [{"t": f"2026-01-01T{time}"} for time in times]


@pytest.mark.parametrize("rows", [0, 1, 10_001])
def test_json_and_csv_give_every_row(sql, rows):
    query = f"SELECT range AS n FROM range({rows})"
    assert json.loads(sql(query)) == [{"n": n} for n in range(rows)]
    assert sql(query, Format.CSV).split() == ["n", *map(str, range(rows))]


def test_a_table_says_when_it_is_cut_short(known, capsys):
    command("FROM range(1001)", known.path)
    printed = capsys.readouterr()
    assert printed.out.split()[-1] == "999"
    assert "first 1,000 rows" in printed.err


def test_names_stay_text(sql):
    assert list(csv.reader(io.StringIO(sql("SELECT payload FROM rejects", Format.CSV))))[1] == [f"'{ODD}"]
    assert ODD in sql("SELECT payload FROM rejects", Format.TABLE)


def test_named_queries_take_a_range(sql):
    assert json.loads(sql(named="slow_ranks", last="10s"))[0]["times_last"] == 10
    assert "slow_ranks" in [row["name"] for row in json.loads(sql(list_named=True))]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"query": "SELEC 1"}, "Parser Error"),
        ({"query": "FROM queue"}, "The tables are .*queue_rates"),
        ({"query": "SELECT device::INT FROM queues"}, "Conversion Error"),
        ({"query": "SELECT ?"}, "parameter"),
        ({"query": "COPY links TO 'links.csv'"}, "use the csv format"),
        ({"query": " -- nothing"}, "empty"),
        ({"query": "SELECT 1", "last": "5m"}, "go with --named"),
        ({"query": "SELECT 1", "named": "drops"}, "not both"),
    ],
)
def test_mistakes_are_explained(sql, capsys, options, message):
    with pytest.raises(InputError, match=message):
        sql(**options)
    assert not capsys.readouterr().out


def test_ctrl_c_stops_a_query_and_keeps_the_connection(known, capsys):
    with connect(known) as db:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits it ignored
        threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            print_result(db, "SELECT sum(hash(range)) FROM range(10000000000)", Format.CSV)
        print_result(db, "SELECT 42 AS n", Format.CSV)
    assert capsys.readouterr().out == "n\n42\n"


def type_into_shell(store, keys):
    with create_pipe_input() as keyboard, create_app_session(keyboard, DummyOutput()):
        keyboard.send_text(keys + "\x04")
        Shell(store, connect(store), Format.CSV).run()


def test_the_shell_survives_errors_and_keeps_history(known, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    type_into_shell(known, "nonsense;\rSELECT count(*) AS n\rFROM links;\r.schema probes\r.run next_actions\r")
    printed = capsys.readouterr()
    assert "error:" in printed.err
    assert printed.out.startswith("n\n8\n")
    assert "rtt_ns,BIGINT,ns," in printed.out
    assert "Isolate host3." in printed.out
    assert "FROM links;" in (tmp_path / "fabricscope" / "sql_history").read_text()


def test_completion_follows_the_context():
    assert "queue_rates" in completions("SELECT * FROM qu", "SELECT * FROM qu")
    columns = completions("SELECT r", "SELECT r FROM probes")
    assert "rtt_ns" in columns
    assert "rank" not in columns
    assert "slow_ranks" in completions(".run sl", ".run sl")
    assert ".schema" in completions(".sc", ".sc")


def test_a_semicolon_in_a_string_or_comment_ends_nothing():
    assert is_complete("SELECT 'it''s'; -- done")
    assert not is_complete("SELECT 'a;")
    assert not is_complete("SELECT 1 -- a;")
