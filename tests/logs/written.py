"""Lines in the wordings of PyTorch, NCCL and the kernel, with made-up values."""

from datetime import UTC, datetime, timedelta

START = datetime(2026, 3, 10, 8, 0, tzinfo=UTC)
T0 = int(START.timestamp()) * 10**9
SECOND = 10**9
BEGIN = "2026-03-10 08:00:00 INFO starting with token=hunter2"


def at(second, layout="%Y-%m-%d %H:%M:%S"):
    return (START + timedelta(seconds=second)).strftime(layout)


def glog(second, rank):
    return f"[rank{rank}]:[E3{at(second, '%d %H:%M:%S')}.000000000 ProcessGroupNCCL.cpp:632]"


def timeout(rank, seq=77, op="ALLREDUCE", size=1024, second=700, group="0(default_pg)", within=None, enqueued=None):
    within = rank if within is None else within
    return (
        f"{glog(second, rank)} [Rank {within}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, "
        f"OpType={op}, NumelIn={size}, NumelOut={size}, Timeout(ms)=600000) ran for 600000 milliseconds before timing "
        f"out.\n{glog(second, rank)} [PG ID 1 PG GUID {group} Rank {within}]  failure detected by watchdog at work "
        f"sequence id: {seq} PG status: last enqueued work: {enqueued or seq}, last completed work: {seq - 1}"
    )


def signalled(rank, enqueued, completed, second=701):
    return (
        f"{glog(second, rank)} [PG ID 0 PG GUID 0(default_pg) Rank {rank}] Received a dump signal due to a collective "
        f"timeout from  rank 5 and we will try our best to dump the debug info. Last enqueued NCCL work: {enqueued}, "
        f"last completed NCCL work: {completed}.This is most likely caused by incorrect usages of collectives"
    )


def nccl(rank, text, second=0, a_host=2, pid=4000):
    return f"[{at(second)}] gpu{rank // a_host}:{pid + rank}:9 [{rank % a_host}] {text}"


def joined(ranks, second=0, **process):
    """Two ranks a host, unless told otherwise. Host n has the address 192.0.2.n."""
    for rank in range(ranks):
        host = rank // process.get("a_host", 2)
        yield nccl(
            rank, f"NCCL INFO NET/IB : Using [0]mlx5_0:1/RoCE [RO]; OOB eth0:192.0.2.{host}<0>", second, **process
        )
        text = (
            f"comm 0xa{rank} rank {rank} nranks {ranks} cudaDev {rank % 2} nvmlDev {rank % 2} busId 1b000 commId 0xc0"
        )
        yield nccl(rank, f"NCCL INFO ncclCommInitRankConfig {text} - Init COMPLETE", second, **process)


def call(rank, count, op="AllReduce", size=8, ranks=4, second=1):
    buffers = f"sendbuff 0x7f00 recvbuff 0x7f00 count {size} datatype 7 op 0 root 0"
    return nccl(rank, f"NCCL INFO {op}: opCount {count:x} {buffers} comm 0xa{rank} [nranks={ranks}] stream 0x1", second)


def retry(rank, host, second=130, status=12):
    text = f"Got completion from peer 192.0.2.{host}<4111> with status={status} opcode=0 len=0 vendor err 129 (Recv)"
    return nccl(rank, f"transport/net_ib.cc:2244 NCCL WARN NET/IB: {text} hca mlx5_0", second)


def kernel(host, second, text):
    return f"{at(second, '%Y-%m-%dT%H:%M:%S+0000')} {host} kernel: {text}"


def flaps(host, first=100, times=3, port="eth2"):
    for second in range(first, first + 20 * times, 20):
        yield kernel(host, second, f"mlx5_core 0000:5e:00.0 {port}: Link down")
        yield kernel(host, second + 6, f"mlx5_core 0000:5e:00.0 {port}: Link up")


def syslog(switch, second, text):
    return f"{at(second, '%b %e %H:%M:%S')}.000000 {switch} NOTICE swss#orchagent: :- doTask: {text}"


def step(number, second, ms=1000.0):
    return f" [{at(second)}] iteration {number:8}/ 5000 | consumed samples: 8 | elapsed time per iteration (ms): {ms} |"


def ras(second, *sections, gpus=8):
    head = f"{at(second, '%a %b %d %H:%M:%S UTC %Y')}\nJob summary\n===========\n\n      2          4            1"
    return "\n\n".join([f"{head}          {gpus}        {gpus}", "Errors\n======", *sections, ""])


def saved(folder, name, *parts):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for part in parts for line in ([part] if isinstance(part, str) else part)))
    return path
