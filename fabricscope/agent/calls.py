"""What the training threads note down, and how much of a step was the rank's own work."""

import time
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True, eq=False)
class Call:
    """One rank's part in one collective."""

    communicator: str
    op: str
    seq: int
    n_ranks: int
    bytes: int | None
    step: int
    issued_ns: int
    is_async: bool
    backward: int
    """The backward pass that issued it, or -1."""
    start_ns: int | None = None
    end_ns: int | None = None
    queued_ns: int = 0
    """Of that time, what it spent behind the rank's own earlier collectives."""
    stream: Any = None
    start_event: Any = None
    end_event: Any = None
    """On a GPU, these stand for the times until the GPU has reached them."""
    work: Any = None
    """PyTorch's handle, where nothing else tells of the end. It keeps the tensors alive."""
    group: Any = None
    """The handle points into its group, so that has to stay as long."""
    held_bytes: int = 0
    exact: bool = True
    """Otherwise its end is only when it was seen to have ended."""
    failed: bool = False
    announced: bool = False
    """It has been reported as entered."""

    def finish(self, future: Any) -> None:
        now_ns = time.time_ns()
        try:
            future.value()
            self.end_ns = now_ns
        except Exception:  # noqa: BLE001 - the job hears of it itself
            self.failed = True


@dataclass(slots=True, eq=False)
class Step:
    number: int
    calls: list[Call] = field(default_factory=list)
    whole: bool = True
    """None of its collectives is missing from `calls`."""
    issued_ns: int = 0
    """When the training thread ended it. A GPU does so at `end_event`."""
    stream: Any = None
    end_event: Any = None

    def compute_ns(self, start_ns: int, end_ns: int) -> int | None:
        """Its length less the waits for collectives, or None if those are not known.

        A rank is taken to wait for a collective until that ends or the rank issues another. But it works on through
        the asynchronous ones of a backward pass, as DDP's buckets are, and waits for them all after the last.
        """
        if not self.whole or any(not one.exact or one.stream not in (None, self.stream) for one in self.calls):
            return None
        waited_ns = busy_until_ns = 0
        for call, following in zip(self.calls, [*self.calls[1:], None], strict=False):
            busy_until_ns = max(busy_until_ns, call.end_ns or 0)
            if call.is_async and following and following.backward == call.backward >= 0:
                continue
            until_ns = min(busy_until_ns, (following and following.start_ns) or end_ns, end_ns)
            waited_ns += max(0, until_ns - max(call.start_ns or end_ns, start_ns))
            busy_until_ns = 0
        return end_ns - start_ns - waited_ns if end_ns - start_ns > waited_ns else None
