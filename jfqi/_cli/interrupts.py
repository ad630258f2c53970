"""Ends the process promptly on Ctrl-C, even while XLA compiles or computes, which Python cannot interrupt."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Iterator

from jfqi._base.writing import unwinding


@contextlib.contextmanager
def ending_the_process() -> Iterator[None]:
    """From here until the process exits, an interrupt prints one line and ends it."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        yield
        return
    # Python runs a handler only between the main thread's bytecodes, but writes to a wake-up socket at once.
    listener, alarm = socket.socketpair()
    alarm.setblocking(False)
    signal.set_wakeup_fd(alarm.detach())
    signal.signal(signal.SIGINT, _unwind)
    watcher = threading.Thread(target=_watch, args=(listener,), daemon=True)
    watcher.start()
    try:
        yield
    except KeyboardInterrupt:
        watcher.join()


def _unwind(*_: object) -> None:
    if unwinding.locked():
        raise KeyboardInterrupt


def _watch(listener: socket.socket) -> None:
    while listener.recv(1)[0] != signal.SIGINT:
        pass
    with unwinding:
        with contextlib.suppress(OSError):
            os.write(2, b"jfqi: interrupted\n")
        os._exit(130)
