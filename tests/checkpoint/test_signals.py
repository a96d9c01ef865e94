"""What becomes of SIGTERM and SIGUSR1 during `fit`, and of the user's own handlers."""

import concurrent.futures
import os
import signal
import subprocess
import sys

import pytest

from tests.checkpoint.kit import ARRAYS, At, crash, fit
from tests.training.kit import built, on

STEP = "on_train_batch_end"


@pytest.fixture(autouse=True)
def usual_handlers():
    usual = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)}
    yield
    for number, handler in usual.items():
        signal.signal(number, handler)


@pytest.fixture(scope="module")
def model():
    return built(on(1))


def sending(*numbers):
    return At(STEP, 2, lambda: [signal.raise_signal(number) for number in numbers])


@pytest.mark.core
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_the_users_handler_runs_once_after_the_backup(tmp_path, model, number, caplog):
    seen = []

    def handler(number, frame):
        seen.append((number, (tmp_path / "backup/latest.weights.h5").exists()))

    signal.signal(number, handler)
    assert fit(model, tmp_path, ARRAYS, sending(number, number)) == 128 + number
    assert seen == [(number, True)] and signal.getsignal(number) is handler
    assert f"Stopped by {number.name} after step 2 of epoch 1" in caplog.text


def test_a_handler_that_a_callback_sets_and_that_exits_costs_no_backup(tmp_path):
    sets = At("on_train_begin", 1, lambda: signal.signal(signal.SIGTERM, lambda *_: sys.exit(7)))
    assert fit(built(on(1)), tmp_path, ARRAYS, sets, sending(signal.SIGTERM)) == 7
    assert (tmp_path / "backup/latest.weights.h5").exists()


def test_signals_are_left_alone_with_no_backup_if_ignored_and_on_other_threads(tmp_path):
    seen, model = [], built(on(1))
    looks = At(STEP, 1, lambda: seen.append(signal.getsignal(signal.SIGTERM)))
    model.fit(**ARRAYS, callbacks=[looks], verbose=0)
    assert seen == [signal.SIG_DFL]
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    assert fit(model, tmp_path, ARRAYS, sending(signal.SIGUSR1)) is None
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        assert thread.submit(fit, model, tmp_path, ARRAYS).result() is None
    assert fit(model, tmp_path, ARRAYS, At(STEP, 1, crash)) == "crashed"
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


FORKS = """
import os, signal
from tfmulti.checkpoint.signals import Notices
Notices().hold()
if not (child := os.fork()):
    signal.raise_signal(signal.SIGTERM)
    os._exit(0)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_forked_loader_can_still_be_ended():
    done = subprocess.run([sys.executable, "-c", FORKS], capture_output=True, text=True, timeout=99)
    assert done.stdout.split() == ["-15"], done.stderr
