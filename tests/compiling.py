"""Counts what JAX compiles."""

import contextlib

import jax


@contextlib.contextmanager
def compilations():
    events = []

    def listen(event, *_, **__):
        events.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
