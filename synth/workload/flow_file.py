"""Reads the flows that a scenario replays."""

from pathlib import Path

import polars as pl

from fabricscope.model.errors import InputError

_NEEDED = ("flow", "src", "dst", "bytes", "start_ns")


def read_flows(path: Path) -> pl.DataFrame:
    """`flow`, `src`, `dst`, `bytes`, `start_ns` and `path`, from CSV or Parquet."""
    if not path.is_file():
        raise InputError(f"flows: there is no file {path}")
    try:
        data = path.read_bytes()
        frame = pl.read_parquet(data) if data.startswith(b"PAR1") else pl.read_csv(data, infer_schema=False)
        frame = frame.rename(lambda name: name.strip().lower())
        frame = frame.select(
            pl.col(name).cast(pl.String).str.strip_chars() for name in (*_NEEDED, "path") if name in frame
        )
    except pl.exceptions.PolarsError as error:
        raise InputError(f"{path}: not a CSV or Parquet table: {str(error).splitlines()[0]}") from None
    if missing := [name for name in _NEEDED if name not in frame]:
        raise InputError(f"{path}: there is no column {missing[0]}; flows need {', '.join(_NEEDED)}")
    frame = frame.filter(pl.any_horizontal(pl.all().is_not_null()))
    frame = frame.with_columns(pl.col("bytes", "start_ns").cast(pl.Int64, strict=False))
    for name in _NEEDED:
        wrong = frame[name].is_null() | (frame[name] <= 0 if name == "bytes" else False)
        if wrong.any():
            expected = {"bytes": "a whole number above 0", "start_ns": "a whole number"}.get(name, "a name")
            raise InputError(f"{path}, row {wrong.arg_true()[0] + 1}: {name} must be {expected}")
    return frame if "path" in frame else frame.with_columns(path=pl.lit(None, pl.String))
