"""SIGINT, SIGTERM and SIGHUP: raised immediately where that is safe, and deferred elsewhere."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_REDELIVERY_DELAY_SECONDS = 0.05


class Interrupted(KeyboardInterrupt):
    """A signal stopped the job at a point where its training state is consistent."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal.Signals(signal_number).name)
        self.status = 128 + signal_number


class SignalHandler:
    """Converts signals to `Interrupted`.

    If `is_multihost`, a signal stays pending until the hosts synchronize, so that all of them stop
    at the same point.
    """

    is_multihost = False
    pending_signal = 0  # The number of the signal received inside `handle_signals`, or 0.
    _is_raised = False

    @contextlib.contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Installs the handler for the duration of the block.

        Python discards an exception raised in a GC callback, a weakref callback or `__del__`, so
        the signal is then delivered again. If other code swallows the exception,
        `raise_if_pending` raises it again.
        """

        def handle_unraisable(unraisable: Any) -> None:
            if not isinstance(unraisable.exc_value, Interrupted):
                return previous_hook(unraisable)
            # Delayed, because an exception raised inside this hook would be discarded too.
            timers.append(threading.Timer(_REDELIVERY_DELAY_SECONDS, self._redeliver_signal))
            timers[-1].start()

        timers: list[threading.Timer] = []
        try:
            with _install_handler(self._receive_signal):
                previous_hook, sys.unraisablehook = sys.unraisablehook, handle_unraisable
                try:
                    yield
                finally:
                    sys.unraisablehook = previous_hook
                    for timer in timers:
                        timer.cancel()
                        timer.join()
                self.raise_if_pending()
        finally:
            self.pending_signal, self._is_raised = 0, False

    def raise_if_pending(self) -> None:
        if self.pending_signal and not self.is_multihost:
            self._is_raised = True
            raise Interrupted(self.pending_signal)

    def _receive_signal(self, signal_number: int, _frame: Any) -> None:
        # A repeated SIGTERM or SIGHUP must not abort the save that the first signal started.
        if signal_number == signal.SIGINT or not self._is_raised:
            self.pending_signal = signal_number
            self.raise_if_pending()

    def _redeliver_signal(self) -> None:
        self._is_raised = False
        signal.pthread_kill(threading.main_thread().ident or 0, self.pending_signal)


handler = SignalHandler()  # Signal dispositions are process-wide, so there is one instance.
handle_signals = handler.handle_signals
raise_if_pending = handler.raise_if_pending


@contextlib.contextmanager
def defer_signals() -> Iterator[None]:
    """Delays a signal until the block ends. A second SIGINT raises `KeyboardInterrupt`."""
    deferred_signals: list[int] = []

    def record_signal(signal_number: int, _frame: Any) -> None:
        if deferred_signals and signal_number == signal.SIGINT and not handler.is_multihost:
            raise KeyboardInterrupt
        deferred_signals.append(signal_number)

    with _install_handler(record_signal):
        yield
    if deferred_signals:
        signal.raise_signal(deferred_signals[0])


@contextlib.contextmanager
def _install_handler(callback: Callable[[int, Any], None]) -> Iterator[None]:
    """Does nothing outside the main thread. A signal that the caller ignores stays ignored."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        for number in _SIGNALS:
            if is_main_thread and signal.getsignal(number) not in (signal.SIG_IGN, None):
                stack.callback(signal.signal, number, signal.signal(number, callback))
        yield
