"""`fabricscope run` as processes of their own, on real Kafka, with a simulated pause storm."""

import subprocess
from contextlib import closing

import yaml
from polars.testing import assert_frame_equal

from fabricscope.batch.analysis import analyze_batches
from fabricscope.config import Config
from fabricscope.ingest.kafka.connect import connect
from fabricscope.ingest.store import Store
from fabricscope.ingest.wire import Publisher
from fabricscope.model.schema import concat
from fabricscope.model.tables import COLLECTIVES, PORTS, QUEUES
from fabricscope.model.units import SECOND
from fabricscope.synth.scenario import load_scenario
from fabricscope.synth.simulation import Simulation
from tests.alerts.harness import get
from tests.environment import CLI, free_port
from tests.waiting import eventually


class Site:
    """A fabric that publishes to Kafka, and services that read it into one store."""

    def __init__(self, stack, folder, address, kafka_settings, receivers, epoch_ns=None, **alerts):
        self._stack, self._folder, self._address = stack, folder, address
        self.simulation, self.sent = Simulation(load_scenario("pause_storm"), seed=1, epoch_ns=epoch_ns), []
        self.transport = stack.enter_context(closing(connect(address)))
        self.publisher = stack.enter_context(closing(Publisher(self.transport, kafka_settings)))
        self.publisher.publish(self.simulation.static)
        self.store = Store.create(folder / "store")
        config = {
            "kafka": {"topic_prefix": kafka_settings.topic_prefix},
            "pipeline": {"commit_every": "500ms"},
            "alerts": {"receivers": receivers, **alerts},
        }
        (folder / "config.yaml").write_text(yaml.safe_dump(config))

    def run(self, *flags, **options):
        self.metrics = f"127.0.0.1:{free_port()}"
        command = [*CLI, "run", "--kafka", self._address, "--store", "store", "--config", "config.yaml"]
        service = subprocess.Popen([*command, "--metrics", self.metrics, *flags], cwd=self._folder, **options)
        self._stack.callback(service.wait)
        self._stack.callback(service.kill)
        return service

    def advance(self, to_s):
        self.sent.append(self.simulation.advance(to_s * SECOND - self.simulation.elapsed_ns))
        return self.sent[-1]

    def stream(self, to_s):
        self.publisher.publish(self.advance(to_s))
        self.publisher.flush()

    def await_live(self):
        eventually(lambda: "fabricscope_catching_up 0" in (get(f"http://{self.metrics}/metrics") or ""))

    def alerting(self):
        return [one for one in self.store.incidents() if one.severity != "info"]

    def is_root(self, incident):
        (fault,) = self.simulation.truth
        ends = [(fault.device, fault.port), (fault.peer_device, fault.peer_port)]
        return incident.kind == "pause_storm" and (incident.root.device, incident.root.port) in ends

    def statuses(self):
        return {status.worker_id: status for status in self.store.statuses()}

    def assert_stored_once(self):
        for table in (QUEUES, PORTS, COLLECTIVES):
            sent = table.merge_duplicates(concat(self.sent)[table.name])
            assert_frame_equal(self.store.read(table.name, columns=sent.columns), sent, check_row_order=False)

    def analysed(self):
        """What one process makes of all that was sent."""
        return analyze_batches([self.simulation.static, *self.sent], Config()).incidents
