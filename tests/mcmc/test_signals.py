import signal

import pytest

from slimbayes.mcmc import signals
from slimbayes.mcmc.parallel import check_cancelled, run_tasks
from slimbayes.mcmc.signals import defer_signals

pytestmark = pytest.mark.usefixtures("default_sigint_handler")


@pytest.mark.parametrize("n_jobs", [1, None])
def test_interrupt_in_a_main_thread_task_is_raised_at_the_next_check(n_jobs):
    reached = []

    def raise_sigint(_):
        signal.raise_signal(signal.SIGINT)
        reached.append("signal")
        check_cancelled()
        reached.append("check")

    with pytest.raises(KeyboardInterrupt):
        run_tasks(raise_sigint, [0], n_jobs)
    assert reached == ["signal"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_deferred_signal_is_handled_once_at_exit():
    calls = []
    signal.signal(signal.SIGINT, lambda number, frame: calls.append(number))
    with defer_signals():
        signal.raise_signal(signal.SIGINT)
        assert not calls
        with defer_signals(False):
            assert len(calls) == 1
            signal.raise_signal(signal.SIGINT)
            assert len(calls) == 2
        signal.raise_signal(signal.SIGINT)
        assert len(calls) == 2
    assert calls == [signal.SIGINT] * 3


def test_repeated_interrupt_is_raised_immediately(monkeypatch):
    with defer_signals():
        signal.raise_signal(signal.SIGINT)
        monkeypatch.setattr(signals, "_FORCE_AFTER_SECONDS", -1)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_ignored_signal_stays_ignored():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with defer_signals():
        assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN
