"""Pauses Python's collector of cycles, which would take a tenth of the time to read and plan a model."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For brief work that makes many objects and keeps most. The others are freed by their counts."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            is_due = gc.get_count()[0] > gc.get_threshold()[0] > 0
            gc.enable()
            if is_due:
                gc.collect(1)  # Left alone, it would search them once in each of its two young generations.
