"""Writes a simulation as a capture: a Parquet file for each table, and `truth.json`."""

import json
from dataclasses import asdict
from pathlib import Path

import pyarrow.parquet as pq

from fabricscope.model.errors import InputError
from fabricscope.model.schema import Batch
from fabricscope.model.tables import TABLES
from fabricscope.synth.simulation import Simulation

TRUTH = "truth.json"
FLOWS = "flows.parquet"
EVENTS = "gnmic-events.json"


class CaptureWriter:
    def __init__(self, folder: Path, simulation: Simulation) -> None:
        self._folder, self._simulation = folder, simulation
        self._writers: dict[str, pq.ParquetWriter] = {}
        folder.mkdir(parents=True, exist_ok=True)
        # Tables left from an earlier run would be read as part of this one; other people's are not ours to replace.
        earlier = [
            path
            for path in (folder / FLOWS, folder / EVENTS, *(folder / f"{name}.parquet" for name in TABLES))
            if path.exists()
        ]
        foreign = [path for name in TABLES for path in folder.glob(f"{name}.*") if path not in earlier]
        if foreign := foreign or ([] if (folder / TRUTH).exists() else earlier):
            raise InputError(f"{foreign[0]} is not from an earlier simulation; give --out a folder of its own")
        for path in earlier:
            path.unlink()
        self._write_truth()

    def publish(self, batch: Batch) -> None:
        for name, rows in batch.items():
            table = rows.to_arrow()
            if name not in self._writers:
                self._writers[name] = pq.ParquetWriter(
                    self._folder / f"{name}.parquet", table.schema, compression="zstd"
                )
            self._writers[name].write_table(table)

    def close(self) -> None:
        """Leaves a whole capture of the time so far, also after Ctrl-C."""
        for writer in self._writers.values():
            writer.close()
        if (flows := self._simulation.flows) is not None:
            flows.write_parquet(self._folder / FLOWS)
        self._write_truth()

    def _write_truth(self) -> None:
        simulation = self._simulation
        document = {
            "scenario": Path(simulation.scenario.name).name,
            "seed": simulation.seed,
            "start_ns": simulation.epoch_ns,
            "end_ns": simulation.now_ns,
            "faults": [asdict(fault) for fault in simulation.truth],
            "worn": [asdict(part) for part in simulation.worn],
        }
        (self._folder / TRUTH).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
