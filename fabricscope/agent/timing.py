"""Finds out when collectives and steps began and ended. A GPU is only ever asked how far it has come."""

import ctypes
import time
from typing import Any

from fabricscope.agent.calls import Call, Step

_CAPTURE_MODE_RELAXED = 2


class Timing:
    """For use by one thread, which is not the job's."""

    def __init__(self) -> None:
        self._latest: dict[Any, tuple[Any, int]] = {}
        """By GPU: an event that it has reached, and when."""
        self._ends_ns: dict[str, int] = {}
        """By communicator."""
        self._relaxed = False

    def update(self, call: Call) -> None:
        """In the order of issue."""
        if call.start_ns is None:
            call.start_ns = self._reached(call.stream, call.start_event, call.issued_ns)
        if call.start_ns is None:
            return
        if call.end_event is not None and call.end_event.query():
            call.end_ns = call.start_ns + _ns(call.start_event.elapsed_time(call.end_event))
        elif call.work is not None and call.work.is_completed():
            try:
                # It ran on its communicator's stream, once its input was ready and the one before it had ended.
                began_ns = max(call.start_ns, self._ends_ns.get(call.communicator, 0))
                self._ends_ns[call.communicator] = call.end_ns = began_ns + _ns(call.work._get_duration())
                call.queued_ns = began_ns - call.start_ns
            except RuntimeError:  # the backend does not time it
                call.end_ns, call.exact = max(call.start_ns, time.time_ns()), False

    def end_of(self, step: Step) -> int | None:
        return step.issued_ns if step.end_event is None else self._reached(step.stream, step.end_event, step.issued_ns)

    def _reached(self, stream: Any, event: Any, issued_ns: int) -> int | None:
        """A GPU tells only the time between two events. None can be before its issue or after now, which ties them to
        the wall clock, and exactly so whenever the GPU has run out of work."""
        if not self._relaxed:
            self._relaxed = allow_queries_during_capture()
        if not event.query():
            return None
        known, known_ns = self._latest.get(stream.device, (event, issued_ns))
        at_ns = min(max(known_ns + _ns(known.elapsed_time(event)), issued_ns), time.time_ns())
        self._latest[stream.device] = event, at_ns
        return at_ns


def allow_queries_during_capture() -> bool:
    """By default, asking about an event while any thread captures a CUDA graph would spoil that capture."""
    mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
    if status := ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)):
        raise RuntimeError(f"cuThreadExchangeStreamCaptureMode gave {status}")
    return True


def _ns(ms: float) -> int:
    return round(ms * 1e6)
