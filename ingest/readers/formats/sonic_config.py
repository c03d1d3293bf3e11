"""SONiC's config_db.json as links, roles and switch settings. It holds credentials, so only these tables are read."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from fabricscope.ingest.readers import scalars
from fabricscope.ingest.readers.formats.sonic_counters import hashes
from fabricscope.ingest.readers.reading import MALFORMED, InputReading, explain
from fabricscope.model.tables import DEVICES, LINKS, SWITCH_SETTINGS

TABLES_READ = (
    *("DEVICE_METADATA", "PORT", "DEVICE_NEIGHBOR", "DEVICE_NEIGHBOR_METADATA", "CABLE_LENGTH", "PORT_QOS_MAP"),
    *("QUEUE", "WRED_PROFILE", "BUFFER_PG", "BUFFER_PROFILE", "BUFFER_POOL", "PFC_WD"),
    *("DEFAULT_LOSSLESS_BUFFER_PARAMETER", "LOSSLESS_TRAFFIC_PATTERN"),
)
# In SONiC's words a leaf is the tier above the top of the rack.
_ROLES = {"torrouter": "leaf", "leafrouter": "spine", "spinerouter": "core", "server": "host"}

Config = dict[str, dict[str, dict[str, Any]]]
Settings = dict[tuple[str, int | None], dict[str, Any]]


def recognises(record: dict[str, Any]) -> bool:
    return any(key.partition("|")[0] in TABLES_READ and isinstance(record[key], dict) for key in record)


def parse(document: dict[str, Any]) -> Config:
    """Entries by table and key, from the file's form or from a dump of the database."""
    config: Config = {}
    for name, entry in hashes(document).items():
        table, bar, key = name.partition("|")
        if table in TABLES_READ:
            entries = {key: entry} if bar else entry
            config.setdefault(table, {}).update(
                {key: fields for key, fields in entries.items() if isinstance(fields, dict)}
            )
    return config


def read(document: dict[str, Any], reading: InputReading) -> None:
    # Nothing of the document may reach `rejects`, whatever goes wrong.
    try:
        _read(parse(document), reading)
    except MALFORMED as error:
        reading.reject(explain(error))


def _read(config: Config, reading: InputReading) -> None:
    own = config.get("DEVICE_METADATA", {}).get("localhost", {})
    device = own.get("hostname") or reading.given.get("device") or _named_by_path(reading)
    ports = config.get("PORT", {})
    cables = {
        port: scalars.metres(text) for group in config.get("CABLE_LENGTH", {}).values() for port, text in group.items()
    }
    for name, fields in ({device: own} | config.get("DEVICE_NEIGHBOR_METADATA", {})).items():
        if role := _ROLES.get(str(fields.get("type")).lower().removeprefix("backend")):
            reading.row(DEVICES, device=name, role=role)
    for port, peer in config.get("DEVICE_NEIGHBOR", {}).items():
        if {peer.get("name"), peer.get("port")} & {None, "None", ""} or port == "eth0":
            reading.skip("neighbours without a name or port, or on the management port")
            continue
        speed = _number(ports.get(port, {}).get("speed"))
        ends = {"a_device": device, "a_port": port, "b_device": peer["name"], "b_port": peer["port"]}
        reading.row(LINKS, **ends, speed_gbps=speed / 1000 if speed else None, length_m=cables.get(port) or None)
    settings: Settings = defaultdict(dict)
    for port, fields in ports.items():
        settings[port, None]["mtu_bytes"] = fields.get("mtu")
        if isinstance(fields.get("alias"), str) and fields["alias"] not in ports:
            reading.session.port_aliases[device, fields["alias"]] = port
    for port, length in cables.items():
        settings[port, None]["cable_m"] = length
    _marking(config, settings)
    _lossless(config, settings, complete=bool(own))
    _buffers(config, settings)
    for (port, queue), values in settings.items():
        reading.row(SWITCH_SETTINGS, device=device, port=port, queue=queue, **values)


def _named_by_path(reading: InputReading) -> str:
    if reading.path is None:
        return reading.detail("device")
    stem = reading.path.name.split(".")[0]
    name = reading.path.resolve().parent.name if stem.lower() == "config_db" else stem
    reading.note(f"It has no hostname, so the switch is called {name}; --device gives another name.")
    return name


def _marking(config: Config, settings: Settings) -> None:
    for place, fields in _by_queue(config.get("QUEUE", {})):
        name = _reference(fields.get("wred_profile"))
        profile = config.get("WRED_PROFILE", {}).get(name)
        if not name:
            settings[place]["ecn"] = False
        elif profile is not None:
            marks = profile.get("ecn", "ecn_none") == "ecn_all" or "green" in profile.get("ecn", "")
            percent = _number(profile.get("green_drop_probability"))
            settings[place] |= {
                "ecn": marks and profile.get("wred_green_enable") != "false",
                "kmin_bytes": profile.get("green_min_threshold"),
                "kmax_bytes": profile.get("green_max_threshold"),
                "pmax": None if percent is None else percent / 100,
            }


def _lossless(config: Config, settings: Settings, complete: bool) -> None:
    """In a fragment, a missing PFC_WD table means unknown. In a whole config it means no watchdog."""
    for ports, fields in config.get("PORT_QOS_MAP", {}).items():
        for port in ports.split(",") if ports != "global" else ():
            settings[port, None]["pfc"] = False
            watched = _queues(str(fields.get("pfcwd_sw_enable", fields.get("pfc_enable"))))
            guard = config.get("PFC_WD", {}).get(port)
            for queue in _queues(fields.get("pfc_enable", "")):
                settings[port, queue]["pfc"] = True
                if complete or "PFC_WD" in config:
                    guarded = guard is not None and guard.get("action") != "alert" and queue in watched
                    settings[port, queue]["watchdog"] = guarded


def _buffers(config: Config, settings: Settings) -> None:
    defaults = next(iter(config.get("DEFAULT_LOSSLESS_BUFFER_PARAMETER", {}).values()), {})
    for place, fields in _by_queue(config.get("BUFFER_PG", {})):
        profile = config.get("BUFFER_PROFILE", {}).get(_reference(fields.get("profile")))
        if fields.get("profile") == "NULL":
            # The switch works this headroom out for itself, so the file does not hold it.
            profile = {"pool": "ingress_lossless_pool", "dynamic_th": defaults.get("default_dynamic_th")}
        if profile:
            pool, exponent = _reference(profile.get("pool")), _number(profile.get("dynamic_th"))
            settings[place] |= {
                "headroom_bytes": profile.get("xoff"),
                "pool": pool,
                "buffer_bytes": config.get("BUFFER_POOL", {}).get(pool, {}).get("size"),
                "alpha": None if exponent is None else 2.0**exponent,
            }


def _by_queue(entries: dict[str, dict[str, Any]]) -> Iterator[tuple[tuple[str, int], dict[str, Any]]]:
    """Keys such as `Ethernet0|3-4` and `Ethernet0,Ethernet4|3`; a chassis puts its host and ASIC in front."""
    for key, fields in entries.items():
        ports, queues = key.split("|")[-2:]
        yield from (((port, queue), fields) for port in ports.split(",") for queue in _queues(queues))


def _queues(text: str) -> list[int]:
    ranges = re.findall(r"(?<!\d)(\d{1,2})(?:-(\d{1,2}))?(?!\d)", text)
    return [queue for low, high in ranges for queue in range(int(low), int(high or low) + 1)]


def _reference(text: str | None) -> str:
    """Older files write `[BUFFER_PROFILE|name]`."""
    return (text or "").strip("[]").rpartition("|")[2]


def _number(text: object) -> float | None:
    value = None if text is None else scalars.number(text)
    return None if value is None else float(value)
