"""A small input of every format, written for these tests."""

import json
import pickle

from tests.readers.harness import T0, event, octets, ruled

LINKS = "a_device,a_port,b_device,b_port,speed_gbps\nhost0,p1,leaf0,p1,400\nleaf0,p2,spine0,p1,12.5\n"
QUEUES = f"ts_ns,device,port,queue,tx_bytes\n{T0},leaf0,p1,3,1234\n{T0 + 10**9},leaf0,p1,3,155000000000000\n"

CONFIG_DB = {
    "DEVICE_METADATA": {"localhost": {"hostname": "tor1", "type": "ToRRouter"}},
    "TACPLUS": {"global": {"passkey": "hunter2"}},
    "SNMP_COMMUNITY": {"hunter2": {"TYPE": "RO"}},
    "PORT": {"Ethernet0": {"alias": "etp1", "speed": "400000", "mtu": "9100"}, "Ethernet8": {"alias": "etp2"}},
    "DEVICE_NEIGHBOR": {"Ethernet0": {"name": "agg1", "port": "Ethernet4"}, "Ethernet8": {"name": "None", "port": ""}},
    "DEVICE_NEIGHBOR_METADATA": {"agg1": {"type": "LeafRouter"}},
    "CABLE_LENGTH": {"ANY": {"Ethernet0": "40m"}},
    "PORT_QOS_MAP": {"global": {}, "Ethernet0": {"pfc_enable": "3,4"}, "Ethernet8": {"pfc_enable": "3"}},
    "QUEUE": {"Ethernet0|3-4": {"wred_profile": "[WRED_PROFILE|ROCE]"}, "Ethernet0|0": {}},
    "WRED_PROFILE": {
        "ROCE": {
            "ecn": "ecn_all",
            "green_min_threshold": "1000",
            "green_max_threshold": "9000",
            "green_drop_probability": "20",
        }
    },
    "BUFFER_PG": {"Ethernet0|3-4": {"profile": "lossless"}},
    "BUFFER_PROFILE": {"lossless": {"xoff": "120000", "pool": "in", "dynamic_th": "-3"}},
    "BUFFER_POOL": {"in": {"size": "50000000"}},
    "PFC_WD": {"GLOBAL": {"POLL_INTERVAL": "200"}, "Ethernet0": {"action": "drop", "detection_time": "200"}},
}


def counters_db(octets_out, oid="oid:0x1"):
    return {
        "COUNTERS_PORT_NAME_MAP": {"Ethernet0": oid},
        "COUNTERS_QUEUE_NAME_MAP": {"Ethernet0:3": "oid:0x15"},
        "COUNTERS_PG_NAME_MAP": {"Ethernet0:3": "oid:0x1a"},
        f"COUNTERS:{oid}": {"SAI_PORT_STAT_IF_OUT_OCTETS": octets_out, "SAI_PORT_STAT_PFC_3_RX_PAUSE_DURATION_US": "7"},
        "COUNTERS:oid:0x15": {"SAI_QUEUE_STAT_PACKETS": "5", "SAI_QUEUE_STAT_PACKETS_last": "4"},
        "COUNTERS:oid:0x1a": {"SAI_INGRESS_PRIORITY_GROUP_STAT_DROPPED_PACKETS": "2"},
    }


def kineto(rank, spans, world=2, **top):
    """Spans are (start, duration) in us."""
    args = {"Collective name": "_allgather_base", "In msg nelems": 10, "Out msg nelems": 20, "dtype": "BFloat16"}
    kernels = [
        {"ph": "X", "cat": "kernel", "name": "ncclDevKernel_Generic(x)", "ts": ts, "dur": dur, "args": args}
        for ts, dur in spans
    ]
    return {
        "distributedInfo": {"rank": rank, "world_size": world},
        "traceEvents": kernels,
        "baseTimeNanoseconds": T0,
    } | top


def recorder_entry(seq, state="scheduled", group="0", **more):
    return {
        "process_group": (group, "default_pg"),
        "collective_seq_id": seq,
        "profiling_name": "nccl:all_reduce",
        "time_created_ns": T0 + seq * 10**9,
        "time_discovered_started_ns": 0,
        "input_sizes": [[4, 8]],
        "input_dtypes": ["Float"],
        "state": state,
    } | more


def recorder(*entries):
    return {"version": "2.10", "pg_config": {"0": {"ranks": "[0, 1, 2, 3]"}}, "entries": list(entries)}


def inspector(rank, seq, us=100, op="AllReduce", communicator="0xa", n_ranks=2, host=None, start_us=None):
    trace = {"event_trace_ts": {"kernel_events": [{"kernel_start_ts": start_us}]}} if start_us else {}
    return {
        "header": {"id": communicator, "rank": rank, "n_ranks": n_ranks, "nnodes": 2},
        "metadata": {"hostname": host or f"gpu{rank}", "pid": 7, "dump_timestamp_us": T0 // 1000},
        "coll_perf": {"coll": op, "coll_sn": seq, "coll_msg_size_bytes": 1024, "coll_exec_time_us": us, **trace},
    }


def nccl_test(hosts, busbw=40.0, ending="# Avg bus bandwidth    : 1.0\n"):
    ranks = "".join(
        f"#  Rank {n:2} Group  0 Pid 1 on {host} device  0 [0000:1b:00] GPU\n" for n, host in enumerate(hosts)
    )
    rows = "".join(
        f"  {size}  {size // 4}  float  sum  -1  1.8e+03  9.0  {busbw:.2f}  0  99.0  9.0  1.00  N/A\n"
        for size in (1024, 2048)
    )
    header = "#  size  count  type  redop  root  time  algbw  busbw  #wrong  time  algbw  busbw  #wrong\n"
    return f"# Collective test starting: all_reduce_perf\n# nThread 1 nGpus 1\n{ranks}{header}{rows}{ending}"


def _lines(*records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


_NEIGHBOUR = "/lldp/interfaces/interface/neighbors/neighbor/state"

# File name: the format that it must be recognised as, and its content.
EXAMPLES = {
    "links.csv": ("CSV", LINKS),
    "queues.csv": ("CSV", QUEUES),
    "queues.jsonl": ("JSON rows", _lines(*({"ts_ns": T0 + n, "device": "a", "port": "p", "queue": 3} for n in (0, 1)))),
    "events": ("gnmic event", _lines([octets("5")], octets(6, T0 + 1))),
    "neighbours": (
        "gnmic event",
        _lines(event({f"{_NEIGHBOUR}/system-name": "spine1", f"{_NEIGHBOUR}/port-id": "Ethernet7"})),
    ),
    "notifications": (
        "gnmic json",
        json.dumps(
            {
                "source": "[2001:db8::1]:6030",
                "timestamp": T0,
                "prefix": "openconfig:qos/interfaces/interface[interface-id=Ethernet1/1]",
                "updates": [
                    {
                        "Path": "output/queues",
                        "values": {"output/queues": {"queue": [{"name": "UC3", "state": {"transmit-pkts": "9"}}]}},
                    }
                ],
            },
            indent=2,
        ),
    ),
    "metrics": (
        "Telegraf JSON",
        _lines(
            {"name": "x", "tags": {"source": "s", "name": "p"}, "fields": {"in_octets": 1}, "timestamp": T0 // 10**9}
        ),
    ),
    "lines": ("Telegraf line protocol", f'if,source=s,name=p\\ 1 in_octets=1u,oper_status="UP" {T0}\n' * 2),
    "inspector": ("NCCL Inspector", _lines(inspector(0, 1, start_us=T0 // 1000), inspector(1, 1))),
    "trace": ("Kineto trace", json.dumps(kineto(0, [(1.5, 2.25)]))),
    "rank_1": (
        "Flight Recorder",
        json.dumps(recorder(recorder_entry(1, "completed", duration_ms=1.5), recorder_entry(2))),
    ),
    "rank_2": ("Flight Recorder", pickle.dumps(recorder(recorder_entry(1), recorder_entry(2)), 2)),
    "benchmark": ("nccl-tests", nccl_test(["a", "b"])),
    "results": (
        "nccl-tests JSON",
        json.dumps(
            {
                "args": ["/opt/all_gather_perf"],
                "env": ["TOKEN=hunter2"],
                "nccl_version": 22807,
                "config": {"devices": [{"rank": 0, "hostname": "a"}]},
                "results": [{"size": 8, "out_of_place": None, "in_place": {"time": 2.5, "alg_bw": 1, "bus_bw": 1.5}}],
                "average_bus_bandwidith": {"bandwidith": 1.5},
            }
        ),
    ),
    "counters": ("SONiC COUNTERS_DB", json.dumps(counters_db("100"))),
    "config": ("SONiC config_db", json.dumps(CONFIG_DB, indent=1)),
    "reply": ("SONiC gNMI reply", json.dumps({"etp1:3": {"SAI_QUEUE_STAT_BYTES": "1"}})),
    "show_json": ("SONiC show JSON", json.dumps({"Ethernet0": {"time": "x", "UC3": {"totalbytes": "1,234"}}})),
    "show": ("SONiC show table", ruled("Port Rx|PFC3|PFC4", "Ethernet0|1,200|N/A", "Ethernet4|0|5")),
    "lldp": (
        "LLDP",
        ruled(
            "LocalPort|RemoteDevice|RemotePortID|Capability|RemotePortDescr",
            "Ethernet0|gpu1|02:00:00:00:00:01|O|ens1f0",
            align=str.ljust,
        ),
    ),
    "lldpctl": (
        "LLDP",
        "Interface:    swp1, via: LLDP, RID: 1\n  Chassis:\n    SysName:      spine1\n  Port:\n"
        "    PortID:       ifname swp7\n",
    ),
    "ethtool": ("ethtool -S", "NIC statistics:\n     [0]: rx_ucast_packets: 1\n     tx_prio3_pause_duration: 25\n"),
    "ibstat": ("ibstat", "CA 'mlx5_0'\n\tCA type: MT4129\n\tPort 1:\n\t\tState: Active\n\t\tRate: 400\n"),
    "sweep": (
        "ibqueryerrors",
        'Errors for 0x1 "sw1"\n   GUID 0x1 port 3: [PortRcvErrors == 8 (8.000)]\n\n## Summary: 2 nodes checked\n',
    ),
    "link": (
        "mlxlink",
        "Operational Info\nState   : Active\nSpeed   : IB-NDR\nWidth   : 4x\nRaw Physical Errors Per Lane  : 1,2\n",
    ),
    "link_json": ("mlxlink JSON", json.dumps({"result": {"output": {"Operational Info": {"State": "Polling"}}}})),
    "write_bw": (
        "perftest",
        " RDMA_Write BW Test\n #bytes  #iterations  BW peak[MB/sec]  BW average[MB/sec]  MsgRate[Mpps]\n"
        " 65536  5000  1000.00  1000.00  0.016000\n",
    ),
    "grep": ("sysfs files", "/sys/class/infiniband/mlx5_0/ports/1/counters/link_downed:4\n"),
    "exporter": (
        "Prometheus text",
        '# TYPE rdma_port_rcv_data_total counter\nrdma_port_rcv_data_total{device="mlx5_0",port="1"} 2.5e+06\n',
    ),
    "lab": (
        "containerlab",
        "name: lab\ntopology:\n  defaults: {kind: sonic-vs}\n  nodes:\n    no:\n    b: {kind: ceos, group: spine}\n"
        '  links:\n    - endpoints: ["no:eth2", "b:eth1_1"]\n'
        "    - {type: host, endpoint: {node: b, interface: eth9}}\n",
    ),
    "cabling": (
        "PTM dot",
        'graph dc {\n "s1" [function="spine"]\n "l1":"swp51" -- "s1":"swp1";\n'
        ' // "x":"a" -- "y":"b"\n'
        ' "l1":"eth0" -- "m":"swp1"\n h1:eth0 -- l1:swp1 [a="b=c, d"]\n}\n',
    ),
    "cables": (
        "NetBox cables",
        "ID;Termination A;Termination B;Device A;Device B;Status;Length\n1;swp1;swp2;l1;s1;Connected;3 m\n"
        "2;swp3;swp4;l1;s1;Planned;\n3;swp5,swp6;swp7;l1;s1;Connected;\n",
    ),
    "subnet": (
        "ibnetdiscover",
        'vendid=0x2c9\nSwitch\t3 "S-01"\t# "MF0;sw1:QM/U1" enhanced port 0 lid 1 lmc 0\n'
        '[1]\t"H-02"[1](02) \t# "gpu1 mlx5_0" lid 2 4xHDR\n\n'
        'Ca\t1 "H-02"\t# "gpu1 mlx5_0"\n[1](02) \t"S-01"[1]\t# lid 2 lmc 0 "MF0;sw1:QM/U1" lid 1 4xHDR\n',
    ),
}
