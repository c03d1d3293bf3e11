"""The results of `compare` as a picture."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fabricscope.model.units import MS
from fabricscope.studies.compare import Result

BLUE, SKY, ORANGE, GREY = "#0072B2", "#56B4E9", "#E69F00", "#777777"  # told apart with any colour vision


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    figure = Figure(figsize=(12, 1.6 + 0.5 * len(results)), layout="constrained")
    steps, *others = figure.subplots(1, 4, sharey=True, width_ratios=[3, 1, 1, 1])
    rows = np.arange(len(results))
    series = (
        ("P50", BLUE, [result.step_p50_ns for result in results]),
        ("P99", SKY, [result.step_p99_ns for result in results]),
        ("P50 after the failure", ORANGE, [result.failed_step_p50_ns for result in results]),
    )
    for place, (label, colour, values) in enumerate(series):
        if any(result.failure for result in results) or colour != ORANGE:
            bars = steps.barh(
                rows + (place - 1) * 0.28, [(ns or 0) / MS for ns in values], 0.28, color=colour, label=label
            )
            texts = [f"{ns / MS:,.0f}" if ns else result.failure for ns, result in zip(values, results, strict=True)]
            steps.bar_label(bars, [text or "" for text in texts], padding=2, fontsize=7)
    steps.set_yticks(rows, [result.design for result in results], parse_math=False)
    steps.set_xlabel("Step time (ms)")
    steps.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    panels = (
        ("Paused (% of queue time)", "%.2f", [100 * result.paused_fraction for result in results]),
        ("Links crossed", "%.2f", [result.hops or 0 for result in results]),
        ("Optics (800G)", "%d", [result.optics for result in results]),
    )
    for axes, (label, spelling, heights) in zip(others, panels, strict=True):
        axes.bar_label(axes.barh(rows, heights, 0.5, color=GREY), fmt=spelling, padding=2, fontsize=7)
        axes.set_xlabel(label)
    for axes in (steps, *others):
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_xlim(0, 1.15 * axes.get_xlim()[1])
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=110)
