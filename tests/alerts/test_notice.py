import pytest

from fabricscope.analytics.alerts.notice import Notice, describe
from fabricscope.model.incident import JobImpact
from tests.alerts.harness import incident

PLACED, STUCK = JobImpact(job="placed", gpus=16), JobImpact(job="stuck", gpus=8, gpu_hours_lost=0.5)


@pytest.mark.parametrize(
    ("jobs", "words", "lost"),
    [
        ([PLACED], "placed (16 GPUs, slowdown not measured)", None),
        ([STUCK], "stuck (8 GPUs, stalled)", "0.5"),
        ([STUCK, PLACED], "stuck (8 GPUs, stalled), placed (16 GPUs, slowdown not measured)", "at least 0.5"),
    ],
)
def test_a_job_that_was_not_measured_is_neither_stalled_nor_free(jobs, words, lost):
    texts = describe(Notice("firing", 1, incident(jobs=jobs), (), 0))
    assert (texts["jobs"], texts.get("gpu_hours_lost")) == (words, lost)
