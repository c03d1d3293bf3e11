"""Reports a PyTorch job's steps, collectives and placement from inside each of its processes.

It imports only the standard library, torch and, for Kafka, kafka-python: nothing else of fabricscope's dependencies
is in a training image.
"""

import logging
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fabricscope.agent.reporter import Reporter

__all__ = ["start", "step", "stop"]

_running: "Reporter | None" = None


def start(out: str | os.PathLike[str] | None = None, kafka: str | None = None, job: str | None = None) -> None:
    """Call it on every rank, before `init_process_group`. It never raises, and a second call does nothing.

    `out` is a folder for files, `kafka` is HOST:PORT. Each argument has a variable, such as FABRICSCOPE_OUT.
    """
    global _running
    if _running:
        return
    try:
        from fabricscope.agent.reporter import Reporter
        from fabricscope.agent.settings import Settings

        _running = Reporter(Settings.of(out, kafka, job))
    except Exception as error:  # noqa: BLE001 - the job matters more than its telemetry
        logging.getLogger(__name__).warning("fabricscope: the agent did not start, and the job goes on: %s", error)


def step() -> None:
    """Ends a step. Without it, each step of a `torch.optim` optimizer does."""
    if _running:
        _running.hooks.end_step_by_hand()


def stop() -> None:
    """Sends the last rows, and ends the reporting for good. A process that exits normally does so by itself."""
    if _running:
        _running.close()
