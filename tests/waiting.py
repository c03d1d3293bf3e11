import time

import pytest


def eventually(condition, within_s=60):
    """The first true value of `condition()`. The limit only ends a test that has failed; it measures nothing."""
    deadline = time.monotonic() + within_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"still false after {within_s} s: {condition}")
        time.sleep(0.02)
    return value
