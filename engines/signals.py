"""The signals that ask a process to stop: Ctrl-C, `kill`, and the loss of its terminal."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = [
    number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")
]


def handle_stop_signals(action: Callable[[], None]) -> None:
    """Calls `action` for each from now on. One that is ignored, as under `nohup`, stays so."""

    def handle(*_: object) -> None:
        _leave_a_closed_terminal()
        action()

    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handle)


@contextmanager
def on_first_stop_signal(action: Callable[[], None]) -> Iterator[None]:
    """Calls `action` if one comes during the block. The process is then expected to end.

    From then on Ctrl-C raises `KeyboardInterrupt`, and the others do nothing: a shell or a
    supervisor often sends them twice, which must not cut short the saving of results.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = {number: signal.getsignal(number) for number in STOP_SIGNALS}

    def act_once() -> None:
        earlier.clear()
        handle_stop_signals(lambda: None)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        action()

    handle_stop_signals(act_once)
    try:
        yield
    finally:
        for number, handler in list(earlier.items()):
            signal.signal(number, handler)


@contextmanager
def ignoring_stop_signals() -> Iterator[None]:
    """A process that is started during the block ignores them too, from its first instant."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = {number: signal.signal(number, signal.SIG_IGN) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _leave_a_closed_terminal() -> None:
    """Discards what is printed to a terminal that has gone, where every print would fail."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)
