"""Work in several steps on stores that were analysed from files, in Chromium."""

import csv
import re

import pytest
from playwright.sync_api import expect
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg

import fabricscope
from fabricscope.analytics.alerts.silences import Silences
from fabricscope.dashboards.server import DashboardServer
from fabricscope.ingest.store import Store
from fabricscope.model.incident import Episode, JobImpact, Root
from fabricscope.model.units import MINUTE, MS
from tests.dashboards.browsing import (
    choose,
    go,
    headline,
    plotted,
    screenshot,
    selection,
    settled,
    shaded,
    tile,
    visit,
)
from tests.environment import REPOSITORY, cli, hardware_case
from tests.sql.stores import append, at, record, storm

pytestmark = pytest.mark.slow

REASON = "tx_bytes: expected a whole number of bytes, but found 'n/a'; check the collector's paths"


def two_groups(step):
    """The even ranks are one communicator, and the odd ranks another. Only rank 3 is ever late."""
    for rank in range(8):
        late, row = 40 * MS * (rank == 3), {"job": "grid", "seq": step, "step": step, "rank": rank}
        yield row | {"op": "compute", "start_ns": at(step), "duration_ns": 100 * MS + late}
        row |= {"op": "all_reduce", "communicator": ("even", "odd")[rank % 2], "bytes": 10**6, "n_ranks": 4}
        yield row | {"start_ns": at(step) + 100 * MS + late, "duration_ns": 100 * MS + 40 * MS * (rank % 2) - late}


@pytest.fixture(scope="module")
def site(browser, tmp_path_factory):
    """The `telemetry_gap` scenario, with a third job, a storm that has ended, a switch never heard, and a reject."""
    path = tmp_path_factory.mktemp("gap")
    cli("simulate", "telemetry_gap", "--out", path / "capture")
    fabricscope.analyze(path / "capture", store=path / "store")
    store = Store.open(path / "store")
    append(store, "collectives", [row for step in range(45) for row in two_groups(step)])
    append(store, "devices", [{"device": "spine9", "role": "spine"}, {"device": "spare0", "role": "host"}])
    source, payload = "/data/" + "collector_export_" * 6 + ".csv", "1767225600000000000,leaf0,p1,3,n/a," * 8
    append(
        store,
        "rejects",
        [{"received_ns": at(5), "source": source, "position": "7", "reason": REASON, "payload": payload}],
    )
    ended = {"state": "resolved", "start_ns": at(4), "detected_ns": at(6), "last_seen_ns": at(10), "end_ns": at(10)}
    record(store, storm(id="ended", **ended, jobs=(JobImpact(job="llm-pretrain", gpus=12, slowdown=8.0),)))
    slow = {"kind": "straggler", "layer": "compute", "root": Root(job="grid", ranks=(3,)), "victims": ()}
    record(
        store,
        storm(
            id="slow", **slow, start_ns=at(35), detected_ns=at(38), jobs=(JobImpact(job="grid", gpus=8, slowdown=1.2),)
        ),
    )
    episodes = tuple(Episode(start_ns=at(start), end_ns=at(start + 5)) for start in (15, 25, 36))
    times = {"start_ns": at(15), "detected_ns": at(17), "end_ns": at(41), "episodes": episodes, "relapses": 2}
    hit = (JobImpact(job="placed", gpus=16), JobImpact(job="stuck", gpus=8, gpu_hours_lost=0.5))
    record(store, storm(id="relapsed", state="resolved", **times, jobs=hit))
    with DashboardServer(store.path, 0) as server:
        yield server.url, store


def editor(tab):
    return tab.get_by_label("Query", exact=True)


def run(tab, query=None):
    if query:
        editor(tab).fill(query)
    tab.get_by_role("button", name="Run").click()


def cell(tab, column):
    return tab.get_by_test_id(f"glide-cell-{column}-0")


def set_range(tab, start, end):
    tab.get_by_role("button", name=re.compile("Whole store|Fixed range")).click()
    tab.get_by_label("From", exact=True).fill(f"2026-01-01 00:00:{start}")
    tab.get_by_label("To", exact=True).fill(f"2026-01-01 00:00:{end}")
    tab.get_by_role("button", name="Show this range").click()
    expect(tab.locator(".fs-top")).to_contain_text(f"00:00:{start} to 00:00:{end}")


def exported(tab, folder):
    with tab.expect_download() as download:
        tab.get_by_role("button", name="Export report").click()
    download.value.save_as(folder / "report.html")
    return (folder / "report.html").as_uri()


def test_a_chart_adds_no_rows_up(tab, site):
    visit(tab, site[0] + "/sql", "SQL")
    choose(tab, "Named queries", "When do I run out")
    expect(tab.get_by_role("heading", name="100 rows")).to_be_visible()
    first = [cell(tab, column).text_content() for column in range(3)]
    tab.get_by_text("Chart", exact=True).click()
    (bars,) = plotted(tab)["data"]
    assert len(set(bars["x"])) == len(bars["x"]) == 60
    assert (bars["x"][0], bars["y"][0]) == (f"{first[0]}:{first[1]}", pytest.approx(float(first[2]), abs=1e-3))
    assert plotted(tab)["layout"]["yaxis"]["range"][1] < 1.1 * bars["y"][0]


def test_run_answers_for_the_range_shown(tab, site):
    visit(tab, site[0] + "/sql", "SQL")
    set_range(tab, "05", "14")
    choose(tab, "Named queries", "Can I trust this screen")
    expect(tab.get_by_text(re.compile("s, for 2026-01-01 00:00:05 to 00:00:14"))).to_be_visible()
    set_range(tab, "33", "40")
    expect(tab.get_by_text("The time range has changed.")).to_be_visible()
    run(tab)
    expect(tab.get_by_text(re.compile("s, for 2026-01-01 00:00:33 to 00:00:40"))).to_be_visible()
    expect(cell(tab, 2)).to_contain_text("00:00:40")


def test_picking_a_query_again_replaces_an_edit(tab, site):
    visit(tab, site[0] + "/sql", "SQL")
    choose(tab, "Named queries", "When do I run out")
    expect(tab.get_by_role("heading", name="100 rows")).to_be_visible()
    text = editor(tab).input_value()
    editor(tab).fill("SELECT 'edited'")
    editor(tab).blur()
    expect(tab.get_by_text("The query has changed.")).to_be_visible()
    choose(tab, "Named queries", "When do I run out")
    expect(tab.get_by_role("heading", name="100 rows")).to_be_visible()
    expect(editor(tab)).to_have_value(text)


def test_the_editor_keeps_its_text_while_another_page_is_shown(tab, site):
    visit(tab, site[0] + "/sql", "SQL")
    editor(tab).fill("SELECT 'ran' AS word")
    editor(tab).press("Control+Enter")
    expect(cell(tab, 0)).to_have_text("ran")
    for text in ("SELECT 'ran' AS word", "SELECT 'never ran'"):
        editor(tab).fill(text)
        go(tab, "Pipeline")
        go(tab, "SQL")
        expect(editor(tab)).to_have_value(text)


def test_a_page_that_is_shown_again_is_sent_whole(tab, site):
    """A reference to what the browser once had freezes the page, if a click meets a refresh."""
    sent = []
    tab.on("websocket", lambda socket: socket.on("framereceived", lambda one: sent.append(ForwardMsg.FromString(one))))
    visit(tab, site[0] + "/pipeline", "Pipeline")
    go(tab, "SQL")
    go(tab, "Pipeline")
    assert max(one.ByteSize() for one in sent) > 10_000
    assert not [one for one in sent if one.WhichOneof("type") == "ref_hash"]


def test_times_can_be_subtracted_and_keep_their_nanoseconds(tab, site):
    visit(tab, site[0] + "/sql", "SQL")
    run(tab, f"SELECT make_timestamp_ns({at(61) + 123456789}) AS later, later - TIMESTAMP '2026-01-01' AS took")
    expect(cell(tab, 1)).to_contain_text("00:01:01.12345")
    with tab.expect_download() as download:
        tab.get_by_test_id("stDownloadButton").get_by_role("button").click()
    (row,) = csv.DictReader(download.value.path().read_text().splitlines())
    assert row["later"] == "2026-01-01 00:01:01.123456789"


def test_the_pipeline_says_who_was_silent_and_when(tab, site):
    url, store = site
    (gap,) = (one for one in store.incidents() if one.kind == "telemetry_gap")
    times = store.read("queues").filter(device=gap.root.device)["ts_ns"].unique().sort()
    after = times.diff().arg_max()
    last, back = (f"00:00:{(times[one] - at(0)) // 10**9:02}" for one in (after - 1, after))
    visit(tab, url + "/pipeline", "Pipeline")
    expect(tile(tab, "Devices reporting")).to_contain_text(f"Silent for a time: {gap.root.device}.")
    expect(tab.locator(".fs-table", has_text="Silent for").locator("tbody tr")).to_have_text(
        [re.compile(f"{gap.root.device}.*{last} UTC.*{back} UTC")]
    )
    expect(tab.locator(".fs-table", has_text="spine9").first.locator("tbody tr")).to_have_text(
        ["spine1spine9", "host1spare0"]
    )


def test_the_reason_for_a_reject_has_room(tab, site):
    tab.set_viewport_size({"width": 1000, "height": 1100})
    visit(tab, site[0] + "/pipeline", "Pipeline")
    reason = tab.get_by_text(REASON).bounding_box()
    assert reason["height"] < 30
    assert tab.locator(".fs-table", has_text=REASON).evaluate("box => box.scrollWidth <= box.clientWidth")


def test_a_job_shows_its_own_incidents_and_no_others(tab, site):
    visit(tab, site[0] + "/jobs?job=vision-finetune", "Jobs")
    expect(tile(tab, "Tail ratio")).to_contain_text("healthy")
    assert shaded(tab) == []
    expect(tab.get_by_role("link", name="Root, victims and evidence")).to_have_count(0)
    visit(tab, site[0] + "/jobs", "Jobs")
    expect(tile(tab, "Tail ratio")).to_contain_text("incident open")
    assert tab.get_by_text("healthy").count() == 0
    assert [start for start, _ in shaded(tab)] == ["00:00:35"]
    screenshot(tab, "a job with an open incident")
    tab.get_by_role("link", name="Root, victims and evidence").click()
    expect(headline(tab)).to_contain_text("straggler at grid rank 3")


@pytest.mark.parametrize(("group", "measure"), [("even", "compute"), ("even", "late"), ("odd", "late")])
def test_ranks_are_those_of_the_chosen_communicator(tab, site, group, measure):
    visit(tab, f"{site[0]}/jobs?job=grid&view=ranks&measure={measure}&collective=all_reduce/{group}/1000000", "Jobs")
    figure = plotted(tab)
    ranks = figure["layout"]["yaxis"]["ticktext"]
    assert ranks == [f"rank {rank}" for rank in range(group == "odd", 8, 2)]
    rows = figure["data"][0]["z"]
    assert [rank for rank, row in zip(ranks, rows, strict=True) if row > min(rows)] == ["rank 3"] * (group == "odd")


def test_an_unknown_job_is_not_replaced_by_another(tab, site):
    visit(tab, site[0] + "/jobs?job=4711", "Jobs")
    expect(tab.get_by_text("No timings of the job 4711 in this range.")).to_be_visible()
    assert tab.locator(".fs-tile, .js-plotly-plot").count() == 0
    screenshot(tab, "an unknown job")
    choose(tab, "Job", "grid")
    expect(tile(tab, "Longest")).to_be_visible()


def test_periods_that_overlap_are_not_compared(tab, site):
    visit(tab, f"{site[0]}/jobs?view=compare&compare=earlier&shift=10s&from={at(30)}&to={at(40)}", "Jobs")
    expect(tab.get_by_text("Earlier: 2026-01-01 00:00:20 to 00:00:29")).to_be_visible()
    tab.get_by_label("How much earlier").fill("9s")
    tab.get_by_label("How much earlier").press("Enter")
    expect(tab.get_by_text("They would overlap: the range lasts 10 s.")).to_be_visible()
    expect(tab.locator(".fs-table")).to_have_count(0)


def test_a_resolved_incident_gives_no_orders(tab, site, tmp_path):
    def is_history():
        banner = tab.locator(".fs-banner.fs-resolved")
        expect(banner).to_contain_text("Resolved. It ended at 2026-01-01 00:00:10 UTC.")
        assert not re.search("Next:|Isolate|sends pause", tab.locator("body").inner_text())

    visit(tab, f"{site[0]}/?from={at(0)}&to={at(14)}", "Overview")
    is_history()
    screenshot(tab, "a resolved incident on the overview")
    visit(tab, site[0] + "/incident?id=ended", "Incident")
    is_history()
    tab.goto(exported(tab, tmp_path))
    is_history()
    tab.get_by_text("What was said while it was open").click()
    expect(tab.get_by_text("Isolate host3.")).to_be_visible()


def test_episodes_are_listed_and_shaded_and_an_unmeasured_job_is_not_stalled(tab, site, tmp_path):
    def is_told(chart):
        expect(tile(tab, "Lasted")).to_contain_text("in 3 episodes")
        listed = tab.locator(".fs-table", has_text="Lasted").locator("tbody tr")
        expect(listed).to_have_text([re.compile(f"{start} UTC.*{end} UTC5 s") for start, end in episodes])
        assert shaded(tab, chart) == episodes
        expect(tab.locator("tr", has_text="placed")).to_contain_text("not measured")
        expect(tile(tab, "Training time lost")).to_contain_text("1 job not measured")
        expect(tab.locator("tr", has_text="stuck")).to_contain_text("stalled")

    episodes = [("00:00:15", "00:00:20"), ("00:00:25", "00:00:30"), ("00:00:36", "00:00:41")]
    visit(tab, site[0] + "/incident?id=relapsed", "Incident")
    is_told(chart=1)
    tab.get_by_role("heading", name="Episodes").scroll_into_view_if_needed()
    screenshot(tab, "episodes")
    tab.goto(exported(tab, tmp_path))
    is_told(chart=1)


def test_a_silence_lasts_as_long_as_is_typed(tab, site):
    visit(tab, site[0] + "/incident?id=slow", "Incident")
    tab.get_by_role("button", name="Silence").click()
    tab.get_by_label("Reason").fill("GPU swap")
    tab.get_by_test_id("stPopoverBody").get_by_label("Your name").fill("ana")
    tab.get_by_label("For how long").fill("a while")
    tab.get_by_role("button", name="Silence alerts").click()
    expect(tab.get_by_test_id("stToast")).to_contain_text("is not a duration")
    settled(tab, "Incident")
    tab.get_by_label("For how long").fill("1h15m")
    screenshot(tab, "the form for a silence")
    tab.get_by_role("button", name="Silence alerts").click()
    expect(tab.get_by_role("button", name="End silence")).to_be_visible()
    (silence,) = Silences(site[1]).all()
    assert (silence.reason, silence.end_ns - silence.start_ns) == ("GPU swap", 75 * MINUTE)


@pytest.mark.parametrize(
    ("link", "title", "filled_in"), [("Root's queue", "Fabric", "queue"), ("Job timings", "Jobs", "collective")]
)
def test_back_takes_one_press(tab, site, link, title, filled_in):
    visit(tab, site[0] + "/incident?id=ended", "Incident")
    tab.get_by_role("link", name=link).click()
    tab.wait_for_url(re.compile(f"{filled_in}="))
    settled(tab, title)
    tab.go_back()
    settled(tab, "Incident")
    assert selection(tab) == {"id": "ended"}


def test_back_undoes_one_choice_at_a_time(tab, site):
    visit(tab, site[0] + "/pipeline", "Pipeline")
    set_range(tab, "05", "14")
    go(tab, "Jobs")
    tab.wait_for_url(re.compile("collective="))
    tab.go_back()
    settled(tab, "Pipeline")
    expect(tab.get_by_role("button", name="Fixed range")).to_be_visible()
    tab.go_back()
    expect(tab.get_by_role("button", name="Whole store")).to_be_visible()


def test_a_flapping_port_of_a_real_router(tab, tmp_path):
    fabricscope.analyze(hardware_case("cisco-flap-bfd-restore") / "input", store=tmp_path)
    with DashboardServer(tmp_path, 0) as server:
        visit(tab, server.url, "Overview")
        expect(tile(tab, "Oversubscription")).to_contain_text("speed is missing at")
        expect(tile(tab, "Oversubscription").locator(".fs-value")).to_have_text("unknown")
        expect(tile(tab, "N+1 headroom")).to_contain_text("No speed for 44 of 205 links")
        screenshot(tab, "the tiles of real routers")
        visit(tab, server.url + "/fabric?device=leaf8&port=HundredGigE0/0/0/18", "Fabric")
        expect(tab.get_by_text("Link flap at leaf8:HundredGigE0/0/0/18").first).to_be_visible()
        assert tab.locator(".fs-healthy").count() == 0
        down, changes, *_ = plotted(tab)["data"]
        assert set(down["text"]) >= {"up", "down"}
        assert sum(filter(None, changes["y"])) == 11
        screenshot(tab, "a flapping port")


def test_the_jobs_page_says_why_a_job_hung_that_has_only_a_log(tab, tmp_path):
    fabricscope.analyze(REPOSITORY / "examples/hung-job", store=tmp_path)
    answer = fabricscope.why(store=tmp_path)
    with DashboardServer(tmp_path, 0) as server:
        visit(tab, server.url + "/jobs?last=all", "Jobs")
        expect(headline(tab)).to_have_text(answer.headline)
        expect(tab.locator(".fs-answer .fs-banner")).to_contain_text("GPU 1 of gpu08 fell off the bus")
        expect(tile(tab, "Suspects")).to_contain_text("gpu08, GPU 1, rank 5")
        expect(tile(tab, "Timeline").locator("li")).to_have_count(len(answer.timeline))
        screenshot(tab, "why")


def test_each_job_has_its_own_answer(site, tab):
    visit(tab, site[0] + "/jobs?job=grid", "Jobs")
    expect(tile(tab, "Suspects")).to_contain_text("rank 3")
    screenshot(tab, "why-slow")
    choose(tab, "Job", "vision-finetune")
    expect(headline(tab)).to_have_text("Nothing was found that harmed this job.")
    expect(tile(tab, "Suspects")).to_have_count(0)
