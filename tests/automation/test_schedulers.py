"""Draining in a real Slurm and a real Kubernetes, both started here on loopback."""

import json
import time
from contextlib import ExitStack

import pytest
import yaml

import fabricscope
from fabricscope.analytics.alerts.draining.schedulers import Kubernetes, Slurm
from fabricscope.analytics.alerts.draining.settings import DrainSettings
from fabricscope.analytics.alerts.notice import DeliveryError
from fabricscope.ingest.store import Store
from tests.automation.draining import Rig, fault, notes
from tests.automation.kubernetes import kubernetes
from tests.environment import REPOSITORY
from tests.faults.site import Site
from tests.slurm_cluster import slurm_cluster
from tests.waiting import eventually

pytestmark = pytest.mark.slow

HOSTS = [f"host{nth}" for nth in range(100)]


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster(absent=HOSTS) as slurm:
        yield slurm


@pytest.fixture
def slurm(cluster):
    yield cluster
    for node in drained(cluster):
        cluster.run("scontrol", "update", f"NodeName={node}", "State=UNDRAIN", check=False)
    assert not drained(cluster)


def drained(slurm):
    listed = slurm.run("sinfo", "-h", "-N", "-t", "drain", "-o", "%N %E")
    return dict(line.split(" ", 1) for line in listed.splitlines())


def reaching(slurm):
    return {"scheduler": "slurm", "prefix": ["env", f"SLURM_CONF={slurm.environment['SLURM_CONF']}"]}


def test_a_storm_streamed_through_kafka_drains_exactly_its_node(slurm, tmp_path, kafka, kafka_settings):
    drain = reaching(slurm) | {"kinds": ["pause_storm", "slow_receiver", "straggler"], "act": True}
    with ExitStack() as stack:
        site = Site(stack, tmp_path, kafka, kafka_settings, {}, epoch_ns=time.time_ns(), drain=drain)
        service = site.run()
        site.stream(10)
        site.await_live()
        site.stream(26)
        eventually(lambda: drained(slurm))
        site.stream(45)
        eventually(lambda: [one.state for one in site.alerting()] == ["resolved"])
        (storm,), node = site.alerting(), site.simulation.truth[0].device
        assert drained(slurm) == {node: f"fabricscope:incident:{storm.id}"}
        fabricscope.incidents(site.store).close(storm.id, "NIC replaced", by="day shift")
        eventually(lambda: len(notes(site.store, storm.id)) == 2)
        service.terminate()
        assert service.wait() == 0
    assert not drained(slurm)
    assert [text.split()[:2] for text in notes(site.store, storm.id)] == [["Drained", node], ["Put", node]]


def test_a_hundred_faults_at_once_drain_no_more_than_the_limit(slurm, service):
    service.start({}, drain=reaching(slurm) | {"kinds": ["pause_storm"], "act": True, "max_per_hour": 3})
    service.record(*(fault(host, harm=100 - nth) for nth, host in enumerate(HOSTS)))
    eventually(lambda: notes(service.store, HOSTS[-1]), within_s=180)
    service.stop()
    assert sorted(drained(slurm)) == HOSTS[:3]
    assert notes(service.store, HOSTS[-1]) == ["Did not drain host99: the limit of 3 nodes an hour has been reached."]


def test_slurm_keeps_its_running_job_and_what_an_administrator_did(slurm, tmp_path):
    rig = Rig(Store.create(tmp_path / "store"), Slurm, **reaching(slurm), resume_after="0s", max_per_hour=9)
    job = slurm.start_job("--nodelist=gpu01")
    slurm.run("scontrol", "update", "NodeName=host1", "State=DRAIN", "Reason=bad fan [rack 3]")
    faults = [fault(name) for name in ("gpu01", "gpu02", "host1", "ALL", "nowhere")]
    rig.step(*faults)
    assert sorted(drained(slurm)) == ["gpu01", "gpu02", "host1"]
    assert slurm.run("squeue", "-h", "-j", job, "-o", "%T").strip() == "RUNNING"
    assert rig.notes("nowhere") == ["Did not drain nowhere: slurm has no such node."]
    slurm.run("scontrol", "update", "NodeName=gpu02", "State=DRAIN", "Reason=RMA")
    rig.step(*(one.ended() for one in faults))
    assert drained(slurm) == {"gpu02": "RMA", "host1": "bad fan [rack 3]"}


def test_kubernetes_is_cordoned_with_the_shipped_role_and_keeps_what_an_administrator_did(tmp_path):
    names, rbac = ["gpu01", "gpu02", "gpu03"], "/apis/rbac.authorization.k8s.io/v1"
    with kubernetes(tmp_path / "kubernetes") as cluster:

        def cordon(name, on):
            cluster.call(f"/api/v1/nodes/{name}", {"spec": {"unschedulable": on}}, "PATCH")

        def cordoned():
            nodes = json.loads(cluster.call("/api/v1/nodes"))["items"]
            return [node["metadata"]["name"] for node in nodes if node["spec"].get("unschedulable")]

        for name in names:
            cluster.call("/api/v1/nodes", {"metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}}})
        cordon("gpu03", True)
        settings = {"scheduler": "kubernetes", "kinds": ["pause_storm"], **cluster.access("fabricscope")}
        rig = Rig(Store.create(tmp_path / "store"), Kubernetes, **settings, resume_after="0s", max_per_hour=9)
        faults = [fault(name) for name in (*names, "nowhere")]
        with pytest.raises(DeliveryError, match="403"):
            rig.step(*faults)

        role = yaml.safe_load((REPOSITORY / "deploy" / "cordon-role.yaml").read_text())
        cluster.call(f"{rbac}/clusterroles", role)
        binding = {"roleRef": {"kind": "ClusterRole", "name": role["metadata"]["name"]}, "metadata": role["metadata"]}
        cluster.call(f"{rbac}/clusterrolebindings", binding | {"subjects": [{"kind": "User", "name": "fabricscope"}]})
        client = Kubernetes(DrainSettings(**settings))
        before = eventually(lambda: _node_once_allowed(client, "gpu01"))
        rig.step()
        assert cordoned() == names
        assert rig.notes("nowhere")[-1] == "Did not drain nowhere: kubernetes has no such node."
        with pytest.raises(DeliveryError, match="409"):
            client.resume(before)

        cordon("gpu02", None)
        cordon("gpu02", True)
        rig.step(*(one.ended() for one in faults))
        assert cordoned() == ["gpu02", "gpu03"]


def _node_once_allowed(client, name):
    try:
        return client.node(name)
    except DeliveryError:
        return None
