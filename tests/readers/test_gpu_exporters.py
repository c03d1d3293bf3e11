"""Pages of dcgm-exporter and AMD's exporter, from files to a verdict."""

import fabricscope
from tests.readers.harness import SECOND, T0, read, write


def dcgm(gpu, xid=0, **values):
    """A GPU that two jobs share is listed for each."""
    values = {"SM_CLOCK": 1980, "GPU_UTIL": 100, "GPU_TEMP": 61, "ROW_REMAP_FAILURE": 0, "XID_ERRORS": xid} | values
    labels = (
        f'gpu="{gpu}",UUID="GPU-{gpu}",pci_bus_id="00000000:{gpu + 0x1B:X}:00.0",device="nvidia{gpu}",Hostname="n1"'
    )
    coded = {"XID_ERRORS": f',err_code="{xid}",err_msg="Some, text"'}
    return "".join(
        f'DCGM_FI_DEV_{name}{{{labels},hpc_job="{job}"{coded.get(name, "")}}} {value}\n'
        for name, value in values.items()
        for job in (7, 8)
    )


def test_the_columns_of_both_exporters(tmp_path):
    nvlink = {"NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL": 2, "NVLINK_REPLAY_ERROR_COUNT_TOTAL": 3}
    amd = "".join(
        f'amd_{name}{{hostname="m1",gpu_id="2"{more}}} {value}\n'
        for name, more, value in (
            ("gpu_health", "", 1),
            ("gpu_edge_temperature", "", 0),
            ("gpu_junction_temperature", "", 55),
            ("gpu_clock", ',clock_type="system",clock_index="0"', 2100),
            ("gpu_clock", ',clock_type="memory",clock_index="8"', 1300),
        )
    )
    result = read(write(tmp_path, f"{T0 // SECOND}.prom", dcgm(3, 79, **nvlink) + amd))
    columns = ("device", "gpu", "temperature_c", "clock_mhz", "utilization", "last_xid", "nvlink_errors", "healthy")
    assert result.rows("gpus", *columns) == [
        ("n1", 3, 61, 1980, 1, 79, 5, None),
        ("m1", 2, 55, 2100, None, None, None, True),
    ]


def test_the_gauge_and_the_kernel_log_tell_of_one_fault(tmp_path):
    for n in range(5):
        write(tmp_path, f"{T0 // SECOND + 30 * n}.prom", dcgm(0) + dcgm(1, 45 * (n > 2)) + dcgm(2, 79 * (n > 2)))
    line = "2026-01-01T00:01:15+0000 n1 kernel: NVRM: Xid (PCI:0000:1d:00): 79, pid=1, GPU has fallen off the bus.\n"
    write(tmp_path, "kern.log", line)
    (fault,) = fabricscope.analyze(tmp_path).incidents
    assert (fault.kind, str(fault.root), fault.start_ns) == ("gpu_fault", "n1 GPU 2", T0 + 75 * SECOND)
