"""Which of the NVIDIA driver's error codes are the hardware's, by the action that NVIDIA gives for each."""

import re

import polars as pl

RESET, REBOOT = "reset the GPU", "reboot the host"
# Left out: an application's own (13, 31, 32, 43), what follows another (45, 154), and notices (63, 92, 121).
HARDWARE = {
    48: ("had an uncorrectable memory error", RESET),
    62: ("halted its microcontroller", RESET),
    64: ("could not remap a bad memory row", RESET),
    74: ("had an NVLink error", RESET),
    79: ("fell off the bus", REBOOT),
    94: ("had a memory error, which it contained", "restart the job"),
    95: ("had a memory error that it could not contain", RESET),
    109: ("timed out in a context switch", RESET),
    119: ("has firmware that stopped answering", RESET),
    120: ("had a firmware error", RESET),
    140: ("had a memory error from which it did not recover", RESET),
    143: ("failed to initialise", RESET),
    **dict.fromkeys((144, 145, 149), ("had an NVLink error", RESET)),
}
# An SXid takes several lines, and only the first two say how grave it is.
_HARMLESS = r"(?i)non-?fatal|Severity 0|Data \{"


def faults_in(events: pl.DataFrame) -> pl.DataFrame:
    """The Xids and SXids that are faults of the hardware, oldest first."""
    kind, harmless = pl.col("kind"), pl.col("message").str.contains(_HARMLESS).fill_null(False)
    grave = (kind == "sxid") | ((kind == "xid") & pl.col("code").is_in(list(HARDWARE)))
    return events.filter(grave & ~harmless).sort("ts_ns", maintain_order=True)


def pci_number(address: str) -> int | None:
    """`gpus.pci_address` for the kernel's `0000:3b:00`."""
    match = re.fullmatch(r"([0-9a-f]{1,8}):([0-9a-f]{2}):([0-9a-f]{2})", address)
    return int("".join(match.groups()), 16) if match else None
