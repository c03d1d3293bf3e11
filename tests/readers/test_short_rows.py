import pytest

from tests.readers.harness import read, write

HEADER = "ts_ns,device,port,queue,tx_bytes,tx_packets,dropped_packets"
WHOLE, SHORT = "1767225600,leaf0,p1,3,123456,12,0", "1767225600,leaf0,p1,3,1"


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
@pytest.mark.parametrize("lines", [(WHOLE, SHORT, ""), (WHOLE, SHORT), (SHORT, WHOLE), (SHORT, SHORT, SHORT, WHOLE)])
def test_a_row_with_too_few_cells_is_rejected_wherever_it_stands(tmp_path, separator, lines):
    result = read(write(tmp_path, "queues.csv", "\n".join((HEADER, *lines)).replace(",", separator)))
    assert result["queues"]["tx_bytes"].to_list() == [123456]
    assert result["rejects"]["reason"].to_list() == lines.count(SHORT) * [
        "the row has 5 cells and the header 7, so it may have been cut short"
    ]


def test_a_separator_at_the_end_of_the_header_asks_for_no_cell(tmp_path):
    assert read(write(tmp_path, "queues.csv", f"{HEADER},\n{WHOLE}\n"))["queues"]["tx_bytes"].to_list() == [123456]
