import math

import polars as pl
import pytest

from fabricscope.analytics.capacity.workload.burstiness import TUNING_STATE, Tuning
from fabricscope.model.errors import InputError
from fabricscope.studies.tune_search import search
from fabricscope.studies.tune_trials import Result, Thresholds
from tests.capacity.commands import report, run
from tests.capacity.test_telemetry import record, ring

CURRENT = Thresholds(200_000, 800_000, 0.2)


class Bowl:
    """A workload whose tail is shortest at known thresholds, and which remembers what it was asked."""

    duration_ns = 10**9

    def __init__(self, best=(60_000, 400_000, 0.08), only_on=None, drops_above=math.inf):
        self.best, self.only_on, self.drops_above, self.runs = best, only_on, drops_above, []

    def run(self, thresholds, seed):
        self.runs.append((thresholds, seed))
        best = self.best if self.only_on is None or seed in self.only_on else vars(CURRENT).values()
        distance = sum(math.log(a / b) ** 2 for a, b in zip(vars(thresholds).values(), best, strict=True))
        return Result(1e6 * (1 + distance), 0, 100, 1e6, float(thresholds.kmax_bytes > self.drops_above))


def test_the_search_finds_the_best_and_checks_it_on_other_seeds():
    bowl = Bowl()
    advice = search(bowl, CURRENT, 1.4e6, trials=40, seed=7)
    assert advice.change
    assert list(vars(advice.recommended).values()) == pytest.approx(bowl.best, rel=0.3)
    assert (advice.search_seeds, advice.check_seeds) == ([7, 8], [9, 10, 11])
    assert {tried for tried, seed in bowl.runs if seed in advice.check_seeds} == {CURRENT, advice.best}
    assert len({tried for tried, _ in bowl.runs}) - 1 == advice.tried <= 40


def test_a_gain_that_holds_only_on_the_searched_seeds_is_not_recommended():
    advice = search(Bowl(only_on=(0, 1)), CURRENT, 1.4e6, trials=30)
    assert (advice.best != CURRENT, advice.change, advice.recommended) == (True, False, CURRENT)


@pytest.mark.parametrize(("ceiling", "drops_above"), [(1e6, math.inf), (1e8, 1e6)])
def test_no_advice_marks_after_pfc_or_drops_packets(ceiling, drops_above):
    advice = search(Bowl((500_000, 4_000_000, 0.05), drops_above=drops_above), CURRENT, ceiling, trials=60)
    assert advice.change
    assert advice.best.kmin_bytes < advice.best.kmax_bytes <= 1e6


def test_a_store_with_thresholds_far_too_low_gets_better_ones(tmp_path):
    store = record(
        tmp_path, ring(range(16), 400), peak_bytes=pl.when(device="leaf1", port="p2").then(1_200_000).otherwise(0)
    )
    with pytest.raises(InputError, match="give today's with --kmin"):
        run("tune", "--store", tmp_path)
    settings = {"device": "leaf1", "kmin_bytes": 5000, "kmax_bytes": 20_000, "pmax": 1.0, "pfc": True}
    store.upsert("switch_settings", pl.DataFrame(settings | {"alpha": 0.125, "buffer_bytes": 16_000_000}))
    answer = report("tune", "--store", tmp_path, "--trials", 4)
    before, after = answer["before"], answer["after"]
    assert (answer["change"], answer["notes"], before["kmax_bytes"]) == (True, [], 20_000)
    assert before["peak_bytes"] == pytest.approx(1_200_000, rel=0.5)
    assert after["tail_ns"] < before["tail_ns"]
    assert after["throughput_gbps"] > before["throughput_gbps"]
    assert after["kmax_bytes"] <= 0.125 * 16e6 / (1 + 8 * 0.125)
    profile = answer["sonic"]["WRED_PROFILE"]["FABRICSCOPE_Q3"]
    assert [profile[f"green_{key}"] for key in ("min_threshold", "max_threshold", "drop_probability")] == [
        str(value) for value in (after["kmin_bytes"], after["kmax_bytes"], round(100 * after["pmax"]))
    ]
    assert store.load(TUNING_STATE, Tuning).seen.peak_bytes == 1_200_000


def test_a_scenario_with_nothing_to_gain_keeps_its_thresholds():
    said = run("tune", "healthy", "--set", "duration=2s", "--trials", 1).stdout
    assert said.startswith("Keep Kmin 200 kB, Kmax 800 kB, Pmax 20%")
    assert '"green_min_threshold": "200000"' in said


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ((), "either a scenario or --store"),
        (("healthy", "--set", "switch.ecn=false"), "no thresholds to tune"),
        (("healthy", "--set", "jobs=[]"), "no tail to improve"),
        (("healthy", "--kmin", 5), "go with --store"),
        (("--store", "x", "--kmin", 9, "--kmax", 5, "--pmax", 0.1), "Kmin up to Kmax"),
    ],
)
def test_bad_arguments_are_explained(args, words):
    with pytest.raises(InputError, match=words):
        run("tune", *args)


def test_a_store_without_watermarks_says_what_to_collect(tmp_path):
    record(tmp_path, ring(range(16), 400))
    with pytest.raises(InputError, match="collect queue watermarks"):
        run("tune", "--store", tmp_path)


def test_a_scenario_of_bursts_that_are_marked_far_too_early_gets_better_thresholds(tmp_path):
    bursts = [f"f{n}_{k},host{k},host0,600000,{n * 2_000_000}" for n in range(5) for k in (1, 2)]
    (tmp_path / "flows.csv").write_text("\n".join(["flow,src,dst,bytes,start_ns", *bursts]))
    (tmp_path / "bursts.yaml").write_text(
        "topology: leaf-spine\nflows: flows.csv\nepoch_ns: 0\nduration: 10ms\nsample_interval: 10ms\n"
        "switch: {kmin_bytes: 5000, kmax_bytes: 20000, pmax: 1}\n"
    )
    answer = report("tune", tmp_path / "bursts.yaml", "--trials", 3)
    assert answer["change"]
    assert answer["after"]["tail_ns"] < 0.8 * answer["before"]["tail_ns"]
