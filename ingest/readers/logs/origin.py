"""What a log's path says of its job, rank, attempt and host, for lines that do not."""

import re
from pathlib import Path

from fabricscope.ingest.readers.reading import InputReading

# Slurm's default is slurm-%j.out, and %x-%j.out is as common. Ray ends its workers' files with their pids.
_SLURM_OUTPUT = re.compile(r"slurm[-_](\d+(?:_\d+)?)\b.*|(?!worker-)(?:.*[-_.])?(\d{5,})\.(?:out|err)(?:\.\w+)?")
_PART_OF_A_JOB = re.compile(r"(?i)\d{1,3}|attempt_\d+|.*(?:rank|node|worker|master|host)[-_.]?\d+")
_RANK = re.compile(r"(?i)(?<![a-z])(?<!local_)(?<!node_)(?<!lora[-_])rank[-_ ]?(\d{1,7})(?!\d)")
_ATTEMPT = re.compile(r"attempt_(\d{1,7})")
_NO_HOST = re.compile(
    r"(?i)(?:^|[-_.])(?:dmesg|kern(?:el)?|journal(?:ctl)?|syslog|messages|logs?|txt|json|gz|\d$)(?![a-z])"
)


def slurm_job(path: Path) -> str | None:
    found = _SLURM_OUTPUT.fullmatch(path.name)
    return found and (found[1] or found[2])


def folder_job(path: Path) -> str:
    """The nearest folder that is not one of a single rank, host or attempt."""
    if path.resolve().parent.name == "fd":  # as in /dev/stdin
        return "stdin"
    return next((one.name for one in path.resolve().parents if not _PART_OF_A_JOB.fullmatch(one.name)), "") or "job"


def given_job(reading: InputReading) -> str | None:
    return reading.given.get("job") or reading.settings.job


def rank_of(path: Path) -> int | None:
    found = _RANK.search(path.name) or _RANK.fullmatch(path.parent.name)
    return int(found[1]) if found else None


def attempt_of(path: Path) -> int | None:
    return next((int(found[1]) for part in path.parts[-3:] if (found := _ATTEMPT.fullmatch(part))), None)


def host_of(path: Path) -> str:
    """`gpu07` for dmesg-gpu07.txt, gpu07.log and gpu07/kern.log."""
    return _NO_HOST.sub("", path.name).strip("-_.") or path.resolve().parent.name or "unknown-device"
