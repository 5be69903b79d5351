"""Deferred handling of SIGINT and SIGTERM.

Numba's wrappers call Python code to convert arguments and results, and do not check every call
for an exception. A `KeyboardInterrupt` raised there causes a segmentation fault. Python runs
signal handlers only in the main thread, so that thread defers them while it calls kernels.
"""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from numba.core.compiler_lock import global_compiler_lock

# A signal that is repeated this many seconds after a pending one is handled immediately.
_FORCE_AFTER_SECONDS = 1.0


@dataclass
class _SignalState:
    is_deferring: bool = False
    pending_handler: Callable[[], Any] | None = None
    pending_since: float = 0.0


_state = _SignalState()


@dataclass(frozen=True)
class _DeferringHandler:
    original: Callable[[int, Any], Any]

    def __call__(self, signal_number: int, frame: Any) -> None:
        if _state.pending_handler is None:
            _state.pending_handler = partial(self.original, signal_number, frame)
            _state.pending_since = time.monotonic()
        is_forced = time.monotonic() - _state.pending_since > _FORCE_AFTER_SECONDS
        # Compilation can take a minute, and Numba does propagate exceptions from it.
        if is_forced or not _state.is_deferring or global_compiler_lock.is_locked():
            handle_pending_signal()


def handle_pending_signal() -> None:
    """Run the handler of a deferred signal, if there is one and this is the main thread."""
    if _state.pending_handler is not None and _is_main_thread():
        handler, _state.pending_handler = _state.pending_handler, None
        handler()


@contextmanager
def defer_signals(is_deferring: bool = True) -> Iterator[None]:
    """Delay the Python handlers of SIGINT and SIGTERM until `handle_pending_signal` or the exit.

    Blocks can be nested, and `is_deferring=False` suspends an outer block's deferral.
    """
    if not _is_main_thread():
        yield
        return
    handle_pending_signal()
    with ExitStack() as stack:
        stack.callback(handle_pending_signal)
        stack.callback(setattr, _state, "is_deferring", _state.is_deferring)
        _state.is_deferring = is_deferring
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            handler = signal.getsignal(signal_number)
            if is_deferring and callable(handler) and not isinstance(handler, _DeferringHandler):
                stack.callback(signal.signal, signal_number, handler)
                signal.signal(signal_number, _DeferringHandler(handler))
        yield


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
