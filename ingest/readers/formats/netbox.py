"""NetBox cables as CSV: its export with all data, and its import form."""

from fabricscope.ingest.readers import scalars
from fabricscope.ingest.readers.formats import delimited
from fabricscope.ingest.readers.formats.lldp import MANAGEMENT_PORT
from fabricscope.ingest.readers.formats.rows import squeezed
from fabricscope.ingest.readers.reading import InputReading
from fabricscope.ingest.readers.source import Source
from fabricscope.ingest.validation.cells import tidied
from fabricscope.model.errors import InputError
from fabricscope.model.tables import LINKS

_ENDS = {
    "a_device": ("devicea", "sideadevice"),
    "a_port": ("terminationa", "sideaname"),
    "b_device": ("deviceb", "sidebdevice"),
    "b_port": ("terminationb", "sidebname"),
}


def recognises(source: Source) -> bool:
    return delimited.find_header(source, _is_header) is not None


def read(source: Source, reading: InputReading) -> None:
    header = delimited.find_header(source, _is_header)
    assert header
    titles = [squeezed(title) for title in header.titles]
    if not all(set(_ENDS[end]) & set(titles) for end in ("a_device", "b_device")):
        raise InputError("this NetBox export has no Device A and Device B columns; use Export > All Data")
    for frame in delimited.frames(source, header, reading):
        for reading.position, cells in zip(
            frame[delimited.LINE], tidied(frame.drop(delimited.LINE)).rows(), strict=True
        ):
            _cable({title: cell or "" for title, cell in zip(titles, cells, strict=True)}, reading)


def _is_header(titles: list[str]) -> bool:
    return all(set(_ENDS[end]) & set(map(squeezed, titles)) for end in ("a_port", "b_port"))


def _cable(cable: dict[str, str], reading: InputReading) -> None:
    ends = {column: cable.get(export) or cable.get(imported, "") for column, (export, imported) in _ENDS.items()}
    kinds = {cable.get(f"side{side}type", "dcim.interface").lower() for side in "ab"}
    ports = (ends["a_port"], ends["b_port"])
    if cable.get("status", "").lower() not in ("", "connected"):
        reading.skip("cables that are planned or being removed")
    elif kinds & {"dcim.frontport", "dcim.rearport"}:
        reading.skip("cables to patch panels")
        reading.note("Cables to patch panels were left out, so the links that run through them are missing.")
    elif kinds != {"dcim.interface"} or cable.get("type", "").lower() == "power" or not all(ends.values()):
        reading.skip("cables that do not join two interfaces")
    elif any(MANAGEMENT_PORT.fullmatch(port) or port.lower().startswith(("console", "psu")) for port in ports):
        reading.skip("management links")
    elif any("," in name for name in ends.values()):
        reading.skip("breakout cables")
        reading.note("Cables with several ports at one end were left out: NetBox lists those ports in no fixed order.")
    else:
        reading.row(LINKS, **ends, length_m=scalars.metres(cable.get("length", "") + cable.get("lengthunit", "")))
