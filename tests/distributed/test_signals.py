import contextlib
import gc
import signal
import sys
import threading

import pytest

from jaxrl.distributed import multihost, signals


@pytest.fixture(autouse=True)
def _reset_sighup():
    """Under nohup, the test process starts with SIGHUP ignored."""
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous_handler)


def raise_signal_in_gc_callback(signal_number):
    gc.callbacks.append(lambda *_: gc.callbacks.pop() and signal.raise_signal(signal_number))
    gc.collect(0)


def raise_signal_in_finalizer(signal_number):
    type("Finalizer", (), {"__del__": lambda _: signal.raise_signal(signal_number)})()


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("send_signal", [raise_signal_in_gc_callback, raise_signal_in_finalizer])
def test_signal_interrupts_blocked_code_when_python_discards_its_exception(
    send_signal, signal_number
):
    def block_after_signal():
        send_signal(signal_number)
        threading.Event().wait(30)
        pytest.fail("The signal was not delivered again.")

    hook = sys.unraisablehook
    with pytest.raises(signals.Interrupted) as raised, signals.handle_signals():
        block_after_signal()
    assert raised.value.status == 128 + signal_number
    assert (sys.unraisablehook, signals.handler.pending_signal) == (hook, 0)


def test_signal_is_raised_again_when_other_code_swallows_it():
    def swallow_signal():
        with contextlib.suppress(BaseException):
            signal.raise_signal(signal.SIGTERM)
        with pytest.raises(signals.Interrupted):
            multihost.synchronize_max([0])

    with pytest.raises(signals.Interrupted), signals.handle_signals():
        swallow_signal()


def test_repeated_signal_does_not_abort_cleanup():
    events = []

    def run_with_cleanup():
        try:
            signal.raise_signal(signal.SIGHUP)
        finally:
            signal.raise_signal(signal.SIGHUP)
            signal.raise_signal(signal.SIGTERM)
            events.append("saved")

    with pytest.raises(signals.Interrupted, match="SIGHUP"), signals.handle_signals():
        run_with_cleanup()
    assert events == ["saved"]


def test_deferred_signal_is_raised_after_block():
    events = []

    def run_deferred_block():
        with signals.defer_signals():
            signal.raise_signal(signal.SIGTERM)
            events.append("finished")
        pytest.fail("The signal was not raised.")

    with pytest.raises(signals.Interrupted, match="SIGTERM"), signals.handle_signals():
        run_deferred_block()
    assert events == ["finished"]
