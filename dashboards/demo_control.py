"""How the dashboard asks the demo's simulator for a fault. They are separate processes, so they share a folder."""

import json
import os
import time
import uuid
from collections.abc import Iterable
from pathlib import Path

from fabricscope.model.errors import InputError


class DemoControl:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).resolve()
        self.folder.mkdir(parents=True, exist_ok=True)

    def offer(self, kinds: Iterable[str]) -> None:
        """Says which faults can be injected."""
        self._write("offered.json", json.dumps(list(kinds)))

    def offered(self) -> list[str]:
        try:
            return json.loads((self.folder / "offered.json").read_bytes())
        except FileNotFoundError:
            return []

    def request(self, kind: str) -> None:
        if kind not in self.offered():
            raise InputError(f"the simulator cannot inject {kind!r}")
        self._write(f"{time.time_ns()}-{uuid.uuid4().hex}.request", kind)

    def take(self) -> list[str]:
        """The faults asked for since the last call, oldest first."""
        kinds = []
        for file in sorted(self.folder.glob("*.request")):
            kinds.append(file.read_text(encoding="utf-8"))
            file.unlink()
        return kinds

    def _write(self, name: str, text: str) -> None:
        draft = self.folder / f"{uuid.uuid4().hex}.draft"
        draft.write_text(text, encoding="utf-8")
        draft.replace(self.folder / name)
