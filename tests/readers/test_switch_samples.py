"""Public samples of switch formats, against values that were worked out from them without these readers."""

import json
from unittest import mock

import polars as pl
import pytest

from fabricscope.ingest.readers import registry
from fabricscope.ingest.readers.formats import ibnetdiscover, sonic_config, telegraf
from fabricscope.ingest.readers.formats.terminal import Transcript, ruled_tables
from fabricscope.model.errors import InputError
from tests.environment import samples
from tests.readers.harness import SNAPSHOT, leaf, leaves, opened, read


def path(name):
    return samples(f"switch/{name}")


def sample(name, **settings):
    result = read(path(name), **SNAPSHOT, **settings)
    assert result["rejects"].is_empty()
    return result


def found(name, **settings):
    return leaves(path(name), **SNAPSHOT, **settings)


def table_rows(name):
    source, reading = opened(path(name))
    return [cells for table in ruled_tables(Transcript(reading), source) for _, cells in table.rows]


def test_gnmic_events():
    name = "gnmic-event/srl_one_leaf_per_event.json"
    assert len(found(name)) == 18
    assert leaf(found(name), "in-packets") == 351770
    row = sample(name).one("ports", "device", "port", "rx_bytes", "ts_ns")
    assert row == ("clab-traps-srl1", "mgmt0", 35284165, 1710890476202665500)

    rows = sample("gnmic-event/srl_json_ietf_strings.json").rows("ports", "device", "port", "rx_bytes")
    assert (len(rows), rows[0], rows[1][1]) == (2, ("172.23.23.2", "mgmt0", 65382630), "1/1/1")

    name = "gnmic-event/srl_oper_state_single_object.json"
    assert sample(name).one("ports", "port", "up", "ts_ns") == ("ethernet-1/1", False, 1607305284170936330)
    assert leaf(found(name), "admin-state") == "disable"

    twice = sample("gnmic-event/srl_concatenated_objects.json")
    assert twice.one("ports", "port", "rx_bytes", "ts_ns") == ("ethernet-1/1", 1740350, 1607582483868459381)
    assert twice.report.skipped.total() == 2


def test_gnmic_json_stream():
    name = "gnmic-json/arista_interface_counters_stream.json"
    every, result = found(name), sample(name)
    assert len(every) == 974
    assert len({(tags["interface_name"], path) for _, _, tags, path, _ in every}) == 949
    assert min(ts for _, ts, *_ in every) == 1615393868081656421
    assert (result.report.skipped.total(), "unchanged_after" in result.notes) == (1, True)
    received = [row for row in result.rows("ports", "ts_ns", "rx_bytes", port="Ethernet51/1") if row[1]]
    assert received == [(1616116193660840945, 27326519), (1616116203660555953, 27326605)]


def test_gnmic_get_has_no_source():
    name = "gnmic-json/arista_get_json_ietf.json"
    assert sample(name).one("ports", "port", "rx_bytes", "tx_bytes", "up") == ("Ethernet1", 111398, 117389, True)
    with pytest.raises(InputError, match="--device"):
        read(path(name))


def test_lanz():
    with mock.patch.object(registry, "_format_of", wraps=registry._format_of) as each_notification:
        row = sample("gnmic-json/arista_lanz.json").one("queues", "port", "queue", "depth_bytes", "ts_ns")
    assert each_notification.call_count == 1 + 7  # the first is also what tells the file from a log
    assert row == ("Ethernet6", 1, 1998240 * 16, 1669906008617720_000)


def test_telegraf():
    errors, traffic = sample("telegraf-influx/arista_from_kafka.lp").rows("ports")
    assert (traffic["device"], traffic["port"]) == ("clab-kafka-ceos1", "Management0")
    assert (traffic["rx_bytes"], traffic["ts_ns"]) == (6886, 1675272646690338017)
    assert (errors["rx_errors"], errors["ts_ns"] < traffic["ts_ns"]) == (0, True)

    name = "telegraf-influx/ciena_prefixed_path.lp"
    assert sample(name).one("ports", "port", "rx_bytes", "tx_bytes") == ("1", 95890972327359, 885293268981054)
    assert telegraf.parse_line(path(name).read_text().strip())[2]["name"] == '"1"'

    rows = sample("telegraf-influx/iosxr_hyphenated_fields.lp").rows("ports", "port", "rx_bytes", "ts_ns")
    assert rows == [(port, 0, 1559145777425000000) for port in ("MgmtEth0/RP0/CPU0/0", "GigabitEthernet0/0/0/0")]


def test_telegraf_without_port_data():
    name = "telegraf-influx/duplicate_key_name_tags.lp"
    tags = telegraf.parse_line(path(name).read_text().strip())[1]
    assert (tags["name"], tags["/network-instances/network-instance/protocols/protocol/name"]) == ("default", "BGP")
    with pytest.raises(InputError, match=r"no rows.*session_state"):
        read(path(name))
    every = found("telegraf-json/batch_envelope.json")
    assert [ts for _, ts, _, name, _ in every if name == "n_images"] == [1458229140 * 10**9] * 2
    with pytest.raises(InputError, match="no rows were read as Telegraf JSON"):
        read(path("telegraf-json/batch_envelope.json"))


def test_counters_db_dump():
    name = "sonic-counters-db/arista7050cx3_dump.json"
    result = sample(name)
    assert [result[table].height for table in ("ports", "queues", "priorities")] == [4, 80, 32]
    assert result.one("ports", "rx_bytes", "rx_discards", port="Ethernet96") == (3626983, 38548)
    assert result.one("queues", "tx_packets", "peak_bytes", port="Ethernet96", queue=0) == (39675, 256)
    assert leaf(found(name), "USER_WATERMARKS/SAI_QUEUE_STAT_SHARED_WATERMARK_BYTES", "Ethernet96", "0") == "512"
    # A multicast queue is no priority, so it has no PFC counters.
    assert result.one("queues", "pfc_rx_frames", port="Ethernet96", queue=10) is None
    assert result["ports"]["ts_ns"][0] // 10**9 == 1602532804


def test_flat_counters_db():
    name = "sonic-counters-db/flat_with_pfcwd_and_ecn.json"
    result, place = sample(name), {"port": "Ethernet0", "queue": 3}
    assert result.one("queues", "pfc_rx_frames", "pfc_tx_frames", "ecn_marked_packets", **place) == (203, 213, 19)
    assert result.one("priorities", "stormed", **place) is True
    assert leaf(found(name), "PFC_WD_DETECTION_TIME", "Ethernet0", "3") == "600000"

    name = "sonic-counters-db/flat_watermarks.json"
    watermark = "_WATERMARKS/SAI_QUEUE_STAT_SHARED_WATERMARK_BYTES"
    assert leaf(found(name), f"USER{watermark}", "Ethernet0", "0") == "2057328"
    assert leaf(found(name), f"PERSISTENT{watermark}", "Ethernet0", "0") == "3057328"
    assert sample(name).one("priorities", "headroom_peak_bytes", port="Ethernet0", queue=1) == 101


def test_sonic_gnmi():
    with pytest.raises(InputError, match="--interface"):
        sample("sonic-gnmi/port.json")
    port = sample("sonic-gnmi/port.json", interface="Ethernet68")
    assert [port.one("queues", "pfc_rx_frames", port="Ethernet68", queue=queue) for queue in (7, 3)] == [2, 0]

    name = "sonic-gnmi/queues_with_periodic.json"
    assert sample(name)["queues"]["queue"].to_list() == [1, 3, 4]
    assert sample(name).one("queues", "peak_bytes", queue=1) == 64
    assert leaf(found(name), "PERIODIC_WATERMARKS/SAI_QUEUE_STAT_SHARED_WATERMARK_BYTES") == "192"

    name = "sonic-gnmi/pfcwd_alias.json"
    assert sample(name).rows("priorities", "port", "queue", "stormed") == [("Ethernet68/1", n, False) for n in (3, 4)]
    assert leaf(found(name), "PFC_WD_DETECTION_TIME", "3") == "200000"

    rows = sample("sonic-gnmi/wildcard_one_field_alias.json").rows("queues", "port", "queue", "pfc_rx_frames")
    assert rows == [("Ethernet1/1", 7, 1), ("Ethernet68/1", 7, 2)]

    group = sample("sonic-gnmi/pg_periodic_watermarks.json")
    assert group.one("priorities", "port", "queue", "ingress_peak_bytes", "headroom_peak_bytes") == (
        "Ethernet16",
        5,
        0,
        0,
    )
    assert group["queues"].is_empty()


def config(name):
    file = path(f"sonic-config-db/{name}.json")
    return sample(f"sonic-config-db/{name}.json"), sonic_config.parse(json.loads(file.read_text()))


def test_whole_config_db():
    result, tables = config("s6000_pfcwd")
    assert (result["switch_settings"]["mtu_bytes"].count(), result["links"].height) == (32, 28)
    link = result.one("links", "speed_gbps", "length_m", "b_device", "b_port", a_port="Ethernet4")
    assert link == (40, 5, "Servers0", "eth0")
    assert result.one("switch_settings", "watchdog", port="Ethernet4", queue=3) is True
    watchdog = tables["PFC_WD"]
    times = watchdog["Ethernet4"]["detection_time"], watchdog["Ethernet4"]["restoration_time"]
    assert (*times, watchdog["GLOBAL"]["POLL_INTERVAL"]) == ("200", "200", "200")

    result, tables = config("arista7050cx3_dump_form")
    assert (result["switch_settings"].height, result["links"].height) == (34, 32)
    link = result.one("links", "a_device", "speed_gbps", "b_device", "b_port", a_port="Ethernet0")
    assert link == ("str2-7050cx3-acs-03", 100, "ARISTA01T2", "Ethernet1")
    assert tables["PORT"]["Ethernet0"]["alias"] == "Ethernet1/1"


def test_config_db_fragments():
    result, _ = config("arista7060x6_qos_fragment")
    marking = result.one("switch_settings", "ecn", "kmin_bytes", "kmax_bytes", "pmax", port="Ethernet0", queue=3)
    assert marking == (True, 131072, 262144, 0.05)
    assert result.rows("switch_settings", "queue", port="Ethernet0", pfc=True) == [(3,), (4,)]
    assert not result.rows("switch_settings", port="global")

    result, tables = config("sn4600c_dynamic_buffers_fragment")
    for queue in (3, 4):
        buffers = result.one("switch_settings", "pool", "headroom_bytes", "buffer_bytes", port="Ethernet0", queue=queue)
        assert buffers == ("ingress_lossless_pool", None, None)
    assert tables["LOSSLESS_TRAFFIC_PATTERN"]["AZURE"] == {"mtu": "1024", "small_packet_percentage": "50"}


@pytest.mark.parametrize(
    ("name", "table", "port", "queue", "expected"),
    [
        ("pfc-counters/commas.txt", "queues", "Ethernet0", 0, {"pfc_rx_frames": 1200, "pfc_tx_frames": 1210}),
        ("pfc-counters/commas.txt", "queues", "Ethernet8", 3, {"pfc_rx_frames": 803}),
        ("pfc-counters/history.txt", "priorities", "Ethernet0", 0, {"pause_transitions": 12}),
        ("pfc-counters/history.txt", "priorities", "Ethernet0", 0, {"estimated_rx_pause_ns": 12_000_000_000}),
        ("queue-counters/namespace_banner.txt", "queues", "Ethernet0", 3, {"tx_packets": 52, "dropped_packets": 19}),
        ("queue-counters/wredcounters.txt", "queues", "Ethernet0", 3, {"ecn_marked_packets": 19}),
        ("watermark/queue_unicast.txt", "queues", "Ethernet0", 0, {"peak_bytes": 2057328}),
        ("watermark/queue_unicast.txt", "queues", "Ethernet4", 3, {"peak_bytes": 1986}),
        ("watermark/pg_headroom.txt", "priorities", "Ethernet0", 3, {"headroom_peak_bytes": 103}),
        ("watermark/pg_headroom.txt", "priorities", "Ethernet8", 7, {"headroom_peak_bytes": 807}),
        ("watermark/pg_shared_multi_asic.txt", "priorities", "Ethernet4", 15, {"ingress_peak_bytes": 215}),
        ("watermark/pg_shared_multi_asic.txt", "priorities", "Ethernet-BP0", 0, {"ingress_peak_bytes": 0}),
        ("pfcwd/stats.txt", "priorities", "Ethernet0", 3, {"stormed": True, "watchdog_drops": 300}),
        ("pfcwd/stats.txt", "priorities", "Ethernet0", 3, {"watchdog_storms": 1, "watchdog_restores": 0}),
        (
            "pfcwd/stats.txt",
            "priorities",
            "Ethernet4",
            3,
            {"stormed": False, "watchdog_storms": 2, "watchdog_restores": 2},
        ),
    ],
)
def test_show_tables(name, table, port, queue, expected):
    assert expected.items() <= sample(f"sonic-cli-{name}").one(table, port=port, queue=queue).items()


def test_show_queues_leaves_out_what_is_missing():
    assert not sample("sonic-cli-queue-counters/namespace_banner.txt").rows("queues", queue=20)
    queues = sample("sonic-cli-queue-counters/port.json")["queues"]
    assert (set(queues["port"]), queues["queue"].max()) == ({"Ethernet8"}, 19)
    assert leaf(found("sonic-cli-queue-counters/wredcounters.txt"), "wreddrp/pkts", "Ethernet0", "UC3") == "52"


def test_show_watchdog_config():
    name = "sonic-cli-pfcwd/config.txt"
    assert sample(name)["switch_settings"]["watchdog"].to_list() == [True] * 3
    assert {(row["action"], row["detection time"], row["restoration time"]) for row in table_rows(name)} == {
        ("drop", "600", "600")
    }


def test_show_interfaces():
    busy, gaps, cleared = (
        f"sonic-cli-interfaces-counters/{name}.txt" for name in ("busy_switch", "na_cells", "after_clear")
    )
    # RX_OK counts packets, so it must not become bytes.
    assert sample(busy).one("ports", "up", "rx_discards", "rx_bytes", port="Ethernet0") == (True, 18682, None)
    assert (table_rows(busy)[0]["rx_ok"], table_rows(busy)[0]["rx_bps"]) == ("471,729,839,997", "653.87 MB/s")
    assert sample(gaps).one("ports", "up", "tx_discards", port="Ethernet0") == (False, None)
    assert sample(gaps).one("ports", "up", "rx_discards", port="Ethernet4") == (None, 1000)
    assert (table_rows(cleared)[0]["rx_ok"], table_rows(cleared)[0]["rx_bps"]) == ("0", "2000.00 MB/s")
    assert sample(cleared)["ports"]["port"][-1] == "Ethernet9"


def test_show_lldp():
    name = "sonic-cli-lldp-table/spaces_in_port_id.txt"
    rows = table_rows(name)
    assert len(rows) == 3
    assert (rows[2]["localport"], rows[2]["remoteportid"], rows[2]["remoteportdescr"]) == (
        "eth0",
        "GigabitEthernet 0/2",
        "",
    )
    assert sample(name).ends[0] == ("sw", "Ethernet112", "T1-1", "hundredGigE1/2")
    assert sample(name).report.skipped == {"management links": 1}

    name = "sonic-cli-lldp-table/two_neighbours_one_port.txt"
    assert sample(name).rows("links", "a_port", "b_port") == [("Ethernet0", f"00:00:00:00:00:0{n}") for n in (1, 2)]
    assert table_rows(name)[0]["remoteportdescr"] == "First MAC"


@pytest.mark.parametrize(
    ("name", "nodes", "links", "link"),
    [
        ("containerlab/clos02.clab.yml", 14, 16, ("leaf1", "e1-1", "spine1", "e1-1")),
        ("containerlab/brief_and_extended_links.clab.yml", 3, 4, ("n1", "e1-3", "n2", "e1-3")),
        ("ptm-dot/ptm_sample.dot", 2, 4, ("switch1", "swp2", "switch2", "swp42")),
        ("ibnetdiscover/ports_mode.out", 6, 4, ("o0001 HCA-1", "1", "ib-i1l1s01", "10")),
    ],
)
def test_topologies(name, nodes, links, link):
    ends = sample(name).ends
    assert (len({end[n] for end in ends for n in (0, 2)}), len(ends)) == (nodes, links)
    assert link in ends


def test_ibnetdiscover_ports_mode():
    result = sample("ibnetdiscover/ports_mode.out")
    assert set(result["links"]["speed_gbps"]) == {100}
    assert not result.rows("links", a_port="37") + result.rows("links", b_port="37")
    assert result.report.skipped == {"ports with no peer": 2}


def test_ibnetdiscover_fabric():
    name = "ibnetdiscover/ndr_dgx_fabric.out"
    fabric, result = ibnetdiscover.parse(*opened(path(name))), sample(name)
    assert (len(fabric.switches), len(fabric.descriptions) - 40, len(fabric.links)) == (40, 582, 1114)
    assert sum({a[0], b[0]} <= fabric.switches for a, b in fabric.links) == 532
    assert set(fabric.links.values()) == {400}
    assert result["links"].height == 1114 - 40
    assert dict(result["devices"].group_by("role").agg(pl.n_unique("device")).rows()) == {
        "host": 542,
        "leaf": 31,
        "spine": 9,
    }
