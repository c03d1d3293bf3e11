"""One record of sacct, squeue or scontrol as a start of a job. Each has its own names for the same fields."""

import re
from collections.abc import Mapping
from datetime import datetime
from zoneinfo import ZoneInfo

from fabricscope.ingest.readers import scalars
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.schedulers.host_lists import MOST_HOSTS, expand
from fabricscope.ingest.readers.schedulers.runs import Run
from fabricscope.model.units import SECOND

SACCT_FIELDS = "JobIDRaw,User,Start,End,State,NodeList,AllocTRES,JobName"
SACCT = f"sacct -a -X -D -P -S START -E END -o {SACCT_FIELDS}"

# Titles without case or punctuation. The first that has a value is used.
TITLES = {
    "job": ("jobidraw", "jobid"),
    "nodes": ("nodelist", "nodelistreason"),
    "start": ("start", "starttime"),
    "end": ("end", "endtime"),
    "state": ("state", "jobstate", "st"),
    "name": ("jobname", "name"),
    "user": ("user", "username", "userid"),
    "restarts": ("restarts", "restartcnt", "restartcount"),
    "tres": ("alloctres", "tresalloc", "tres"),
    "tres_a_node": ("trespernode",),
    "elapsed": ("time", "runtime"),
}
_NOTHING = {"", "unknown", "none", "none assigned", "n/a", "(null)"}
_CODES = {"R": "RUNNING", "PD": "PENDING", "CG": "COMPLETING", "CF": "CONFIGURING", "S": "SUSPENDED", "ST": "STOPPED"}
_CODES |= {"CD": "COMPLETED", "CA": "CANCELLED", "F": "FAILED", "TO": "TIMEOUT", "NF": "NODE_FAIL", "PR": "PREEMPTED"}
# In these states, the end that squeue and scontrol give is only the time limit.
_ACTIVE = ("RUNNING", "COMPLETING", "CONFIGURING", "SUSPENDED", "STOPPED", "SIGNALING", "STAGE_OUT")
_GPUS = re.compile(r"(?:^|,)(?:gres[/:])?gpu(:[^,=]+?)??[=:](\d+)(?=,|\(|$)")
_ELAPSED = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")
_LOCAL = "Its times name no zone, and were taken for UTC. If they are local, give --timezone."
_TWICE = "Some times fall in the hour that the clocks repeat. Set SLURM_TIME_FORMAT=%s to have them exact."
_NO_START = "It gives no start times, so its jobs are taken to have been running throughout. Give --time, or add %S."


def run_of(record: Mapping[str, str], reading: InputReading, taken_ns: int | None = None) -> Run | None:
    """None if it is no job that has started. `taken_ns` is when the command was run. Raises ValueError."""
    known = {title: text for title, cell in record.items() if (text := cell.strip().strip('"')).lower() not in _NOTHING}
    field = {name: next(filter(None, map(known.get, titles)), "") for name, titles in TITLES.items()}
    job, nodes, state = field["job"], field["nodes"], re.split(r"[ +,]", field["state"].upper())[0]
    state = _CODES.get(state, state)
    if "." in job:
        reading.skip("steps of jobs")
        return None
    timed = any(title in record for title in TITLES["start"])
    # While the processes of a requeued job are being stopped, it has the next attempt's number and starts "now".
    requeued = state == "COMPLETING" and field["elapsed"] in ("0:00", "00:00:00")
    if state == "PENDING" or requeued or not nodes or nodes.startswith("(") or (timed and not field["start"]):
        reading.skip("jobs that have not started")
        return None
    if not re.fullmatch(r"\d+([_+]\d+)?", job, re.ASCII):
        raise ValueError(f"{job[:40]!r} is not the id of a job")
    if nodes.endswith("+"):
        raise ValueError("its list of nodes is cut short; run sacct with -P")
    start_ns = local_time(field["start"], reading) if timed else _start_by_elapsed(field["elapsed"], taken_ns, reading)
    end_ns = local_time(field["end"], reading, start_ns) if field["end"] and state not in _ACTIVE else None
    if end_ns is None and state and state not in _ACTIVE:
        raise ValueError(f"it is {state[:40]}, but has no end; add the field End")
    return Run(
        job,
        nodes,
        start_ns,
        end_ns,
        int(field["restarts"]) if field["restarts"].isdecimal() and len(field["restarts"]) < 9 else None,
        field["name"] or None,
        re.sub(r"\(\d+\)$", "", field["user"]) or None,
        state or None,
        _gpus(field["tres"], field["tres_a_node"], len(expand(nodes))),
    )


def local_time(text: str, reading: InputReading, not_before_ns: int | None = None) -> int:
    if text.isdecimal():
        return scalars.timestamp(text)
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text[:40]!r} is not a time; unset SLURM_TIME_FORMAT, or set it to %s") from None
    if time.tzinfo:
        return round(time.timestamp()) * SECOND
    if reading.settings.timezone == "UTC":
        reading.note(_LOCAL)
    zone = ZoneInfo(reading.settings.timezone)
    first_ns, second_ns = (round(time.replace(tzinfo=zone, fold=fold).timestamp()) * SECOND for fold in (0, 1))
    if first_ns < second_ns:
        reading.note(_TWICE)
    return second_ns if first_ns < (not_before_ns or 0) else first_ns


def _start_by_elapsed(elapsed: str, taken_ns: int | None, reading: InputReading) -> int | None:
    if taken_ns is None or not (match := _ELAPSED.fullmatch(elapsed)):
        reading.note(_NO_START)
        return None
    days, hours, minutes, seconds = map(int, match.groups("0"))
    return taken_ns - (((days * 24 + hours) * 60 + minutes) * 60 + seconds) * SECOND


def _gpus(tres: str, a_node: str, nodes: int) -> int | None:
    """A count by model may stand beside the total. Where the accounts leave GPUs out, the request still has them."""
    for listed, factor in ((tres, 1), (a_node, nodes)):
        if not listed.endswith("+") and (counts := _GPUS.findall(listed)):
            total = next((int(count) for model, count in counts if not model), sum(int(n) for _, n in counts)) * factor
            if total > 8 * MOST_HOSTS:
                raise ValueError(f"{total:,} GPUs are more than any job has")
            return total
    return 0 if tres and not tres.endswith("+") else None
