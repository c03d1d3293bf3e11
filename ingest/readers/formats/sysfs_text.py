"""Files of /sys/class/infiniband and /sys/class/net beside their paths, as `grep`, `tail` or a loop prints them."""

import re

from fabricscope.ingest.readers.formats.terminal import FROM_HOST, Transcript
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.source import Source

_PORT = r"(?P<adapter>[\w.-]+)/ports/(?P<port>\d+)"
_COUNTERS = "(?:hw_)?counters/+"
_PATH = rf"(?:(?:\S*/)?(?:{_PORT}/+(?:{_COUNTERS})?|net/(?P<netdev>[\w.-]+)/(?:statistics/)?)|(?:\./)?{_COUNTERS})"
_FILE = re.compile(rf"{FROM_HOST}\s*(?:==> )?{_PATH}(?P<name>\w+)(?: <==|:|[:=\s]+(?P<value>[\w-].*))?")
_BARE = re.compile(r"(?:\./)?(?P<name>\w+):(?P<value>\d+)")


def recognises(source: Source) -> bool:
    if "/ports/" not in source.head and "/net/" not in source.head and "counters/" not in source.head:
        return False
    lines = [line.rstrip() for line in source.head.split("\n", 2000)[:2000] if len(line) < 300]
    files = [file for file in map(_FILE.fullmatch, lines) if file]
    # A C source path such as `transport/net/ib/x` in a log is no sysfs file.
    return any(not file["netdev"] or "/sys/" in file[0] for file in files) or (
        bool(re.search(rf"{_PORT}/(hw_)?counters", source.head)) and any(map(_BARE.fullmatch, lines))
    )


def read(source: Source, reading: InputReading) -> None:
    # Some counters are summed, so each port's are gathered until the time moves on.
    ports: dict[tuple[str, int, str], dict[str, str]] = {}
    transcript, named, folder = Transcript(reading), None, None
    for line in transcript.lines(source):
        folder = re.search(_PORT, transcript.prompt) or folder
        file = _FILE.fullmatch(line) if len(line) < 300 else None
        if file and not file["value"]:
            named = file
            continue
        if file or (named and line[:1].isalnum()):
            value, file = file["value"] if file else line, file or named
            assert file
            where, host, netdev = file if file["adapter"] else folder, file["host"], file["netdev"]
        elif folder and (file := _BARE.fullmatch(line)):
            value, where, host, netdev = file["value"], folder, None, None
        else:
            continue
        port = netdev or reading.detail("interface", where and f"{where['adapter']}:{where['port']}")
        key, named = (host or transcript.device(), transcript.time(), port), None
        if ports and next(iter(ports))[1] != key[1]:
            _store(ports, reading)
        ports.setdefault(key, {})[f"{'net' if netdev else 'rdma'}/{file['name']}"] = value
    _store(ports, reading)


def _store(ports: dict[tuple[str, int, str], dict[str, str]], reading: InputReading) -> None:
    for (device, ts_ns, port), values in ports.items():
        with reading.rejecting(port):
            reading.counters(device, ts_ns, {"port": port}, values)
    ports.clear()
