"""Several workers of one store on real Kafka, as they join, leave, die and freeze."""

import random
import signal
import time
from contextlib import closing

from tests.alerts.harness import Hook
from tests.faults.site import Site
from tests.waiting import eventually


def test_workers_and_the_correlator_come_and_go_and_nothing_is_lost(stack, tmp_path, kafka, kafka_settings):
    seed = random.randrange(2**32)
    print(f"moments of the kills: seed {seed}")
    rng, hook = random.Random(seed), stack.enter_context(closing(Hook()))
    site = Site(stack, tmp_path, kafka, kafka_settings, {"hook": {"type": "webhook", "url": hook.url}})
    workers = {name: site.run("--worker-id", name) for name in "abc"}

    def shared_by(names):
        """Returns the correlator once exactly these are at work, and have every shard between them."""
        since_ns = time.time_ns()

        def settled():
            fresh = [one for one in site.statuses().values() if one.worker_id in names and one.updated_ns > since_ns]
            ready = [one for one in fresh if one.shards and not one.catching_up]
            whole = len(ready) == len(names) and sorted(n for one in ready for n in one.shards) == [0, 1, 2, 3]
            return whole and [one.worker_id for one in ready if one.correlator]

        (correlator,) = eventually(settled, 90)
        return correlator

    def stream_and_kill(name, to_s):
        site.stream(to_s)
        time.sleep(rng.uniform(0, 2))
        workers[name].kill()

    site.stream(10)
    correlator = shared_by("abc")

    # A worker dies as the storm begins, and comes back under its name.
    plain, frozen = rng.sample(sorted(set("abc") - {correlator}), 2)
    stream_and_kill(plain, 22)
    workers[plain] = site.run("--worker-id", plain)
    site.stream(24)
    ((_, storm_id),) = eventually(hook.events, 60)

    # The correlator dies for good while another worker is frozen, so the third is left with everything.
    stream_and_kill(correlator, 26)
    workers[frozen].send_signal(signal.SIGSTOP)
    site.stream(28)
    assert shared_by(plain) == plain
    site.stream(30)
    workers[frozen].send_signal(signal.SIGCONT)
    site.stream(32)
    shared_by(plain + frozen)

    # One joins and two leave, with rows still coming.
    last = site.run("--worker-id", "d", "--until-idle", "3s")
    for name, to_s in ((plain, 38), (frozen, 45)):
        site.stream(to_s)
        workers[name].terminate()
    assert [one.wait(90) for one in (workers[plain], workers[frozen], last)] == [0, 0, 0]

    site.assert_stored_once()
    assert site.store.read("queues")["interval_ns"].null_count() == site.store.read("queues").n_unique(
        ["device", "port", "queue"]
    )
    (storm,), (expected,) = site.alerting(), [one for one in site.analysed() if one.severity != "info"]
    assert site.is_root(storm)
    assert (storm_id, storm.id, storm.state) == (expected.id, expected.id, "resolved")
    assert (storm.start_ns, storm.end_ns, storm.victims) == (expected.start_ns, expected.end_ns, expected.victims)
    assert list(dict.fromkeys(hook.events())) == [("firing", storm_id), ("resolved", storm_id)]
