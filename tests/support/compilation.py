"""Counting XLA compilations."""

import contextlib

import jax
import numpy as np

COMPILATION_EVENT = "/jax/core/compile/backend_compile_duration"


@contextlib.contextmanager
def record_compilations():
    """Yields a list that receives the name of each function that is compiled in the block.

    A hit in the persistent cache counts as a compilation. A new function is compiled first as a
    positive control, so an empty list can't be the result of a renamed event.
    """
    names = []

    def record_event(event, duration, fun_name="", **metadata):
        if event == COMPILATION_EVENT:
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        jax.jit(lambda x: x + 1)(np.float32(0))
        assert len(names) == 1, "the positive control's compilation was not recorded"
        names.clear()
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
