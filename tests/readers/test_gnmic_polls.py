"""Reading a poll at once must give exactly what reading its messages one by one gives."""

import json
import random

import pytest

from fabricscope.ingest.readers import ReaderSettings, registry
from fabricscope.ingest.readers.reading import InputReading, Session
from fabricscope.model.schema import concat
from tests.readers.harness import SECOND, T0, event

COUNTERS = "/interfaces/interface/state/counters"
PAUSE = "/qos/interfaces/interface/switch-priority/state/in-pause-duration"
# Stamped with the time of its last change.
UNCHANGING = {"interface_name": "e4"}
SAMPLES = [
    ({"interface_name": "e1"}, [f"{COUNTERS}/in-octets", f"{COUNTERS}/in-fcs-errors", f"{COUNTERS}/in-errors", "/x"]),
    ({"interface_name": "e2"}, [f"{COUNTERS}/out-octets", "/interfaces/interface/state/oper-status"]),
    ({"interface_name": "e2"}, [f"{COUNTERS}/in-crc-errors", f"{COUNTERS}/in-mac-pause-frames"]),
    ({"interface_interface-id": "e1", "switch-priority_priority": "3"}, [PAUSE]),
    ({"interface_interface-id": "e1", "switch-priority_priority": "roce"}, [PAUSE]),
    ({"interface_name": "e3"}, ["/interfaces/interface/ethernet/state/port-speed", f"{COUNTERS}/out-octets"]),
    (UNCHANGING, [f"{COUNTERS}/in-octets"]),
    ({"interface_name": 'é,"}'}, [f"{COUNTERS}/in-octets"]),
]
ODD_VALUES = [0, -1, 2**32 - 1, 2**63, 10**17, "007", "12", "UP", "N/A", "1,500", "}", "", 1.5, True, None, [1], {}]
ODD_VALUES += ["DOWN", "SPEED_400GB", "SPEED_2500MB", "4294967295", 10**16, 4]
ODD_TIMES = [T0, T0 - 7200 * SECOND, T0 + 7200 * SECOND, T0 // SECOND, 2**63 + 5, 9 * 10**18]


def messages(rng, count, oddness):
    for number in range(count):
        events = []
        for tags, paths in rng.sample(SAMPLES, rng.choice([1, 1, 2])):
            ts = rng.choice(ODD_TIMES) if rng.random() < oddness else T0 + number // 3 * SECOND
            values = {path: rng.choice(ODD_VALUES) if rng.random() < oddness else number for path in paths}
            if tags is UNCHANGING:
                ts, values = T0 + number // 300 * 100 * SECOND, dict.fromkeys(paths, number // 300)
            parts = [values] if rng.random() < 0.3 else [{path: value} for path, value in values.items()]
            events += [event(part, ts, rng.choice(["a:1"] * 9 + ["b:1"]), **tags) for part in parts]
        text = bytearray(json.dumps(events[0] if len(events) == 1 else events, separators=(",", ":")).encode())
        if rng.random() < oddness:
            at = rng.randrange(len(text))
            text[at : at + rng.choice([0, 1, 1, 9, 999])] = rng.choice([b"", *(bytes([c]) for c in b'{}[]",:0\\ \xff')])
        yield number, bytes(text)


def outcome(read, **settings):
    batches = []
    reading = InputReading(Session(ReaderSettings(**settings), batches.append, streaming=True), "topic")
    read(reading)
    reading.flush()
    rows = {name: frame.drop("received_ns", strict=False).rows() for name, frame in concat(batches).items()}
    return rows, reading.report


@pytest.mark.parametrize("settings", [{}, {"unchanged_after": "5s"}, {"limits": {"series": 7, "message_bytes": 900}}])
@pytest.mark.parametrize("oddness", [0.02, 0.3])
def test_a_poll_reads_as_its_messages_do(settings, oddness):
    sent = list(messages(random.Random(1), 3000, oddness))

    def by_poll(reading):
        for start in range(0, len(sent), 500):
            registry.read_messages(sent[start : start + 500], reading)

    def by_message(reading):
        for reading.position, value in sent:
            registry.read_message(value, reading)

    rows, report = outcome(by_poll, **settings)
    assert (rows, report) == outcome(by_message, **settings)
    assert rows["ports"]
    assert rows["rejects"]


def test_a_sample_seen_before_is_not_parsed_again(monkeypatch):
    parsed, read_message = [], registry.read_message
    monkeypatch.setattr(registry, "read_message", lambda value, to: (parsed.append(value), read_message(value, to)))
    events = [[event({f"{COUNTERS}/in-octets": n}, T0 + n * SECOND)] for n in range(5)]
    sent = list(enumerate(json.dumps(one, separators=(",", ":")).encode() for one in events))
    rows, _ = outcome(lambda reading: registry.read_messages(sent, reading))
    assert [row[5] for row in rows["ports"]] == [0, 1, 2, 3, 4]
    # The second time confirms the device's clock.
    assert parsed == [sent[0][1], sent[1][1]]
