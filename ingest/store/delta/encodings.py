"""How each column of a Parquet file is encoded: quickly for new rows, and tightly for settled ones.

BYTE_STREAM_SPLIT would save a little more, but many releases of Spark cannot read it with their default reader.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

_PLAIN, _DICTIONARY, _DIFFERENCES = "PLAIN", "RLE_DICTIONARY", "DELTA_BINARY_PACKED"
_PAGE_ROWS = 65_536
_SAMPLE_ROWS = 1_009
_TRIAL_PIECES, _TRIAL_PIECE_ROWS = 24, 1_024
# The higher level saves a twentieth, and takes several times as long: worth it only for few rows.
_LEVEL, _HIGHER_LEVEL, _FEW_ROWS = 3, 15, 100_000
# Columns that shrink by less than this are not worth the time, until they are settled.
_LEAST_SAVED = 0.25

Options = dict[str, Any]
"""Of `pyarrow.parquet.write_table`."""


def quick(rows: pa.Table) -> Options:
    """Guessed from a sample of each column's values."""
    guesses = dict(zip(rows.column_names, map(_guess, rows.columns), strict=True))
    packed = [name for name, (_, compressed) in guesses.items() if compressed]
    return _options({name: encoding for name, (encoding, _) in guesses.items()}) | {
        "compression": dict.fromkeys(guesses, "none") | dict.fromkeys(packed, "zstd"),
        "compression_level": dict.fromkeys(packed, 1),
    }


def tight(rows: pa.Table) -> Options:
    """Each column gets the encoding that does best on a few stretches of it."""
    step = max(rows.num_rows // _TRIAL_PIECES, _TRIAL_PIECE_ROWS)
    numbers = rows.select([one.name for one in rows.schema if one.type in (pa.int64(), pa.float64())])
    trial = pa.concat_tables(numbers.slice(start, _TRIAL_PIECE_ROWS) for start in range(0, rows.num_rows, step))
    integers = trial.select([one.name for one in trial.schema if one.type == pa.int64()])
    sizes = {_PLAIN: _sizes(trial, _PLAIN), _DICTIONARY: _sizes(trial, _DICTIONARY)}
    sizes[_DIFFERENCES] = _sizes(integers, _DIFFERENCES)
    chosen = {one.name: _DICTIONARY if _is_text(one.type) else _PLAIN for one in rows.schema}
    for name in trial.column_names:
        chosen[name] = min((found[name], encoding) for encoding, found in sizes.items() if name in found)[1]
    return _options(chosen) | {"compression_level": _HIGHER_LEVEL if rows.num_rows < _FEW_ROWS else _LEVEL}


def _options(encodings: dict[str, str]) -> Options:
    return {
        "use_dictionary": [name for name, encoding in encodings.items() if encoding == _DICTIONARY],
        "column_encoding": {name: encoding for name, encoding in encodings.items() if encoding == _DIFFERENCES},
        "compression": "zstd",
        "compression_level": _LEVEL,
        "write_batch_size": _PAGE_ROWS,
        "max_rows_per_page": _PAGE_ROWS,
        "store_schema": False,
    }


def _sizes(rows: pa.Table, encoding: str) -> dict[str, int]:
    written: list[pq.FileMetaData] = []
    options = _options(dict.fromkeys(rows.column_names, encoding))
    pq.write_table(rows, pa.MockOutputStream(), write_statistics=False, metadata_collector=written, **options)
    group = written[0].row_group(0)
    return {name: group.column(number).total_compressed_size for number, name in enumerate(rows.column_names)}


def _is_text(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_dictionary(dtype) or pa.types.is_string_view(dtype))


def _guess(column: pa.ChunkedArray) -> tuple[str, bool]:
    """The encoding, and whether to compress. Zeros, and runs such as a device's time, compress fastest as they are."""
    if column.type not in (pa.int64(), pa.float64()) or len(chunk := max(column.chunks, key=len)) < 2:
        return _DICTIONARY if _is_text(column.type) else _PLAIN, True
    # Whatever stands in the gaps will do for a guess.
    values = np.frombuffer(chunk.buffers()[1], np.int64, len(chunk), 8 * chunk.offset)
    sample, before = (part[:: 1 + len(chunk) // _SAMPLE_ROWS] for part in (values[1:], values[:-1]))
    changing, whole = 4 * np.count_nonzero(sample != before) >= len(sample), column.type == pa.int64()
    if changing and len(column) >= _PAGE_ROWS and _is_noise(sample):
        return _PLAIN, False
    repeated = sample[0] and sample.min() == sample.max()  # zstd is slow on one small number repeated
    return _DIFFERENCES if whole and (changing or repeated) else _PLAIN, True


def _is_noise(sample: np.ndarray) -> bool:
    return bool(len(pa.compress(sample.tobytes(), "zstd")) > (1 - _LEAST_SAVED) * sample.nbytes)
