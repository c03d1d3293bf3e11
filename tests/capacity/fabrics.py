"""Small fabrics, and the plain calculation that the fast one must equal: one demand at a time, link by link."""

import itertools
import math
import random
from collections import defaultdict, deque

import numpy as np
import polars as pl

from fabricscope.analytics.capacity.check import check
from fabricscope.analytics.capacity.fabric import FabricState
from fabricscope.analytics.capacity.outlook import Outlook
from fabricscope.analytics.capacity.settings import Routing
from fabricscope.analytics.capacity.study import Study
from fabricscope.analytics.capacity.workload.demand import from_table, uniform
from fabricscope.model.topology import Topology


def links_of(cables):
    """From `(a, b, gbps)`; ports are numbered in the order that they are cabled."""
    ports = defaultdict(lambda: itertools.count(1))
    rows = [(a, f"p{next(ports[a])}", b, f"p{next(ports[b])}", float(gbps)) for a, b, gbps in cables]
    return pl.DataFrame(rows, ["a_device", "a_port", "b_device", "b_port", "speed_gbps"], orient="row")


def clos(leaves=4, hosts=4, spines=4, planes=1, gbps=400, uplink_gbps=None, cross_links=0):
    """`hosts` under each leaf. By default the uplinks are sized for 1:1."""
    uplink_gbps = uplink_gbps or gbps * hosts / spines
    cables = []
    for plane, leaf in itertools.product(range(planes), range(leaves)):
        name = f"leaf{plane * leaves + leaf}"
        cables += [(f"host{leaf * hosts + host}", name, gbps) for host in range(hosts)]
        cables += [(name, f"spine{plane * spines + spine}", uplink_gbps) for spine in range(spines)]
    crossing = [(f"spine{spine}", f"spine{spines + spine}", uplink_gbps) for spine in range(spines)]
    return cables + crossing * cross_links


def study_of(cables, demand, fabric_only=False, devices=None, **routing):
    """`demand` is a uniform load, or rows of `(src, dst, gbps)`."""
    fabric = FabricState.of(Topology.build(links_of(cables), devices))
    if isinstance(demand, float):
        offered = uniform(fabric, demand)
    else:
        table = pl.DataFrame(demand, {"src": pl.String, "dst": pl.String, "gbps": pl.Float64}, orient="row")
        offered = from_table(fabric.topology, table)
    return Study(fabric, offered, Routing(**routing), fabric_only)


def uneven(seed):
    """A random fabric of two or three tiers with missing, doubled and slow links, and sometimes links within a tier."""
    rng = random.Random(seed)
    flaws = rng.choice([0, 0.03, 0.3])
    cables = clos(rng.randint(2, 4), rng.randint(1, 3), rng.randint(1, 4), planes := rng.randint(1, 2), 400, 400)
    spines = sorted({b for _, b, _ in cables if b.startswith("spine")})
    leaves = sorted({a for a, _, _ in cables if a.startswith("leaf")})
    extra = rng.choice(["none", "cores", "cross", "mesh"])
    if extra == "cores":
        cables += [(spine, f"core{core}", 400) for spine in spines for core in range(2)]
    elif extra == "cross" and planes == 2:
        cables += [(a, b, 400) for a, b in zip(spines, spines[len(spines) // 2 :], strict=False)] * 2
    elif extra == "mesh":
        cables += [(*rng.sample(leaves, 2), 400) for _ in range(2)]
    flawed = []
    for a, b, gbps in cables:
        copies = rng.choice([0, 2, 2]) if rng.random() < flaws else 1
        flawed += [(a, b, 200 if rng.random() < flaws else gbps) for _ in range(copies)]
    rng.shuffle(flawed)
    hosts = sorted({a for a, _, _ in flawed if a.startswith("host")})
    return flawed, [
        (a, b, rng.randint(10, 150)) for a in hosts for b in rng.sample(hosts, min(2, len(hosts))) if a != b
    ]


def pairs_of(study):
    """Any demand as rows of device ids."""
    cluster, rates = study.demand.cluster, study.demand.rates.toarray()
    hosts = np.flatnonzero(cluster >= 0)
    return [
        (a, b, rates[cluster[a], cluster[b]]) for a in hosts for b in hosts if a != b and rates[cluster[a], cluster[b]]
    ]


def plain_load(study, fail=(), planes=()):
    """The utilisation of each port, and the traffic with no path."""
    fabric, topology = study.fabric.without(fail, planes), study.topology
    out = defaultdict(list)
    for port in np.flatnonzero(np.repeat(fabric.routable, 2)).tolist():
        out[int(topology.port_device[port])].append((port, int(topology.peer_device[port]), fabric.gbps[port // 2]))
    load, lost, senders = np.zeros(topology.n_ports), 0.0, defaultdict(list)
    for src, dst, gbps in pairs_of(study):
        senders[dst].append((src, gbps))
    for dst, rows in senders.items():
        hops, weights = _towards(out, dst, topology.is_host, study.routing)
        arriving = defaultdict(float, rows)
        lost += sum(gbps for src, gbps in rows if not weights[src])
        for node in [src for src, _ in rows] + sorted(hops.keys() - {dst}, key=hops.get, reverse=True):
            total = sum(weights[node].values())
            for (port, peer, speed), weight in weights[node].items():
                load[port] += arriving[node] * weight / total / speed
                arriving[peer] += arriving[node] * weight / total
    return load, lost


def _towards(out, dst, is_host, routing):
    hops, frontier = {dst: 0}, deque([dst])
    while frontier:
        for _, peer, _ in out[node := frontier.popleft()]:
            if peer not in hops and not is_host[peer]:
                hops[peer] = hops[node] + 1
                frontier.append(peer)
    weights, behind = defaultdict(dict), {dst: math.inf}
    for node in [*list(hops)[1:], *(host for host in list(out) if is_host[host] and host != dst)]:
        blind = is_host[node] and routing.failover == "fabric"
        useful = [link for link in out[node] if link[1] in hops]
        nearest = min((hops[peer] for _, peer, _ in useful), default=0)
        closer = [link for link in useful if blind or hops[link[1]] == nearest]
        for port, peer, speed in closer:
            trunk = sum(other for _, same, other in closer if same == peer)
            narrowed = 1 if blind else min(1, behind[peer] / trunk)
            weights[node][port, peer, speed] = speed * narrowed if routing.by_capacity else 1
        behind[node] = math.inf if hops.get(node) == 1 else sum(weights[node].values())
    return hops, weights


def outlook_of(store, settings, before=None, news=()):
    return check(store, settings, before or Outlook(), news).outlook
