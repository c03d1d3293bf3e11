"""The agent in real PyTorch, with gloo on the CPU."""

from pathlib import Path
from statistics import median

import pytest

import fabricscope
from fabricscope.ingest.kafka.broker.tether import tethered
from fabricscope.ingest.store import Store
from tests.agent.jobs import rows_in, run_alone, torchrun, with_kafka_python
from tests.environment import CLI, free_port
from tests.readers.harness import write
from tests.waiting import eventually

pytestmark = pytest.mark.slow

DDP = Path(__file__).with_name("ddp.py")
WITHOUT_HOOKS = "if hasattr(dist.ProcessGroup, 'register_pre_hook'): del dist.ProcessGroup.register_pre_hook"


def service(folder, *flags):
    Store.create(folder / "store")
    return tethered([*CLI, "run", "--store", str(folder / "store"), "--metrics", "off", *flags], folder / "service.log")


def named(store, kind):
    return [one for one in store.incidents() if one.kind == kind and one.end_ns is None]


@pytest.mark.parametrize("sink", ["files", "kafka"])
def test_the_service_names_a_slowed_rank_and_then_a_stuck_one(tmp_path, sink, request, kafka_settings):
    if sink == "kafka":
        address, topic = request.getfixturevalue("kafka"), f"{kafka_settings.topic_prefix}-agent"
        config = {"kafka": {"topic_prefix": kafka_settings.topic_prefix}, "readers": {"topics": [topic]}}
        flags = ["--kafka", address, "--config", str(write(tmp_path, "config.yaml", config))]
        settings = {"FABRICSCOPE_KAFKA": address, "FABRICSCOPE_TOPIC": topic, "PYTHONPATH": with_kafka_python(tmp_path)}
        sender = ["true"]
    else:
        flags, settings = ["--kafka", f"file:{tmp_path / 'log'}"], {"FABRICSCOPE_OUT": tmp_path / "rows"}
        sender = [*CLI, "send", "--follow", str(tmp_path / "rows"), *flags, "--positions", str(tmp_path / "positions")]
    with (
        service(tmp_path, *flags),
        tethered(sender, tmp_path / "send.log"),
        torchrun(tmp_path, ["-m", "fabricscope.agent", DDP, tmp_path], 4, SLURM_JOB_ID=4711, **settings) as job,
    ):
        store = Store.open(tmp_path / "store")
        eventually(lambda: (store.read("collectives")["step"].max() or 0) >= 15, 200)
        assert named(store, "hang") == []
        (tmp_path / "slow").touch()
        (slowed,) = eventually(lambda: named(store, "straggler"))
        assert (slowed.root.job, slowed.root.ranks, slowed.layer) == ("4711", (2,), "compute")
        (tmp_path / "stuck").touch()
        (stuck,) = eventually(lambda: named(store, "hang"))
        assert (stuck.root.ranks, stuck.severity, job.poll()) == ((2,), "page", None)
        (tmp_path / "done").touch()
        (tmp_path / "stuck").unlink()
        assert job.wait(60) == 0
        eventually(lambda: store.read("placement")["end_ns"].count() == 4)
        eventually(lambda: not named(store, "straggler") + named(store, "hang"))
    collectives = store.read("collectives")
    assert (collectives["attempt"].n_unique(), collectives["duration_ns"].null_count()) == (1, 0)
    reduced = collectives.filter(op="all_reduce")
    assert reduced.height == 4 * reduced["seq"].max()
    assert store.read("rejects").is_empty()
    assert "fabricscope:" not in (tmp_path / "job.log").read_text()


@pytest.mark.parametrize("setup", ["", WITHOUT_HOOKS], ids=["hooks", "as before hooks"])
def test_each_kind_of_collective_is_reported_and_still_gives_its_result(tmp_path, setup):
    script = tmp_path / "kinds.py"
    script.write_text(KINDS.format(setup))
    with torchrun(tmp_path, [script], 2, FABRICSCOPE_OUT=tmp_path / "rows") as job:
        assert job.wait(200) == 0, (tmp_path / "job.log").read_text()
    rows = [row for row in rows_in(tmp_path / "rows") if row["rank"] == 1 and row.get("op") not in (None, "waiting")]
    ended = {
        (row["communicator"], row["op"], row["seq"]): row["bytes"] for row in rows if row["duration_ns"] is not None
    }
    assert ended == {
        ("0", "all_reduce", 1): 16,
        ("1", "all_reduce", 1): 16,
        ("0", "all_gather", 1): 32,
        ("0", "all_to_all", 1): 16,
        ("0", "broadcast", 1): 16,
        ("0", "gather", 1): 16,
        ("0", "scatter", 1): 16,
        ("0", "reduce", 1): 16,
        ("0:0>1", "recv", 1): 16,
        ("0", "barrier", 1): None,
    }
    assert fabricscope.analyze(tmp_path / "rows").incidents == []


KINDS = """
import torch, torch.distributed as dist, fabricscope.agent
{}
fabricscope.agent.start()
dist.init_process_group("gloo")
rank, other = dist.get_rank(), dist.new_group()
dist.all_reduce(total := torch.ones(4))
with torch.inference_mode():
    dist.all_reduce(total, group=other, async_op=True).wait()
dist.all_gather(both := [torch.zeros(4), torch.zeros(4)], total + rank)
dist.all_to_all_single(swapped := torch.zeros(4), total + rank)
dist.broadcast(told := total + rank, 1)
dist.gather(total, None if rank else [torch.zeros(4), torch.zeros(4)])
dist.scatter(torch.zeros(4), None if rank else both)
dist.reduce(torch.ones(4), 0)
dist.recv(total, 0) if rank else dist.send(total * 2, 1)
assert [one[0] for one in (*both, swapped, told, total)] == [4, 5, 4, 5, 8 if rank else 4]
dist.barrier()
dist.destroy_process_group()
"""


def test_steps_follow_one_of_two_optimizers_also_in_compiled_code(tmp_path):
    run_alone(
        tmp_path,
        """
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        optimizers = [torch.optim.SGD([one], lr=0.1) for one in model.parameters()]
        compiled = torch.compile(model, backend="eager")
        for step in range(6):
            time.sleep(0.05)
            compiled(torch.ones(4)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
        """,
    )
    computed = rows_in(tmp_path / "fabricscope-agent", "compute")
    assert [row["step"] for row in computed] == [1, 2, 3, 4, 5]
    assert median(row["duration_ns"] for row in computed) >= 50e6
    assert [row["step"] for row in rows_in(tmp_path / "fabricscope-agent", "all_reduce")] == list(range(6))


def test_a_missing_topic_is_named_as_the_reason(tmp_path, kafka):
    code = "dist.all_reduce(torch.ones(4)); time.sleep(4)"
    options = write(tmp_path, "options.json", '{"max_block_ms": 500}')
    settings = {"FABRICSCOPE_KAFKA": kafka, "FABRICSCOPE_TOPIC": "never-made", "FABRICSCOPE_KAFKA_OPTIONS": options}
    assert "no broker lists the topic" in run_alone(tmp_path, code, PYTHONPATH=with_kafka_python(tmp_path), **settings)


@pytest.mark.parametrize("sink", ["a file in the way", "a disk that blocks", "no broker"])
def test_with_its_sink_dead_the_job_finishes_and_the_loss_is_told(tmp_path, sink):
    code = """
        for step in range(100):
            dist.all_reduce(torch.ones(4))
            agent.step()
        time.sleep(0.5)
    """
    settings = {"FABRICSCOPE_OUT": tmp_path / "rows", "FABRICSCOPE_JOB": "job"}
    if sink == "a file in the way":
        (tmp_path / "rows").touch()
    elif sink == "a disk that blocks":
        code = (
            """
        import os
        os.makedirs("rows/job")
        for second in range(int(time.time()), int(time.time()) + 100):
            os.mkfifo(f"rows/job/rank0-{second}.jsonl")
        """
            + code
        )
    else:
        settings = {"FABRICSCOPE_KAFKA": f"127.0.0.1:{free_port()}", "PYTHONPATH": with_kafka_python(tmp_path)}
    # 100 collectives, 99 steps, and the start and end of the placement.
    assert "rank 0 dropped: 201" in run_alone(tmp_path, code, **settings)
