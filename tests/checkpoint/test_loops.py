"""A loop of the user's own that stops and resumes, in one process."""

import concurrent.futures
import signal
import subprocess
import sys

import pytest
import tensorflow as tf

import tfmulti
from tests.checkpoint import kit, loops
from tests.checkpoint.loops import ROWS, Loop, X
from tests.training.kit import assert_same, built, on, plain

thorough = pytest.mark.thorough


@pytest.mark.parametrize(
    ("data", "how", "stop", "first", "second"),
    [
        pytest.param("ours", "next", 7, on(2, shard="weights"), on(1), marks=pytest.mark.core),
        pytest.param("ours", "over", 7, on(1), on(3, shard="optimizer"), marks=pytest.mark.core),
        ("stock", "over", 7, on(1), on(1)),
        *(
            pytest.param(data, how, stop, on(2), on(3), marks=thorough)
            for data in loops.DATA
            for how in ("next", "over", "over_endless")
            for stop in (0, 6, 8)
            if (data, how) != ("stock", "next")
        ),
    ],
)
def test_a_resumed_loop_ends_as_an_uninterrupted_one(tmp_path, data, how, stop, first, second):
    rows, state = loops.resumed(first, second, tmp_path, data, how, stop)
    want_rows, want = loops.uninterrupted(data)
    assert rows == want_rows
    assert_same(state, want, 1e-4)


@pytest.mark.parametrize("how", ["next", "over", "over_endless"])
def test_an_order_with_no_seed_outlasts_several_stops_and_a_step_back(tmp_path, how):
    def start(seed):
        data = lambda: tfmulti.dataset((X, ROWS), batch_size=4, shuffle=True)  # noqa: E731
        tf.keras.utils.set_random_seed(seed)
        return Loop(plain, tmp_path, data(), how)

    want, rows = start(0).run(), []
    for seed, until in enumerate([4, 4, 9]):
        loop = start(seed)
        loop.manager.restore_or_initialize()
        rows += loop.run(until)
        loop.manager.save()
    loop.run(13)
    loop.manager.restore_or_initialize()
    assert rows + loop.run() == want


@pytest.mark.parametrize("data", ["ours", "stock"])
def test_a_pass_that_has_not_begun_keeps_its_order(tmp_path, data):
    def save(loop):
        loop.checkpoint.batches = loop.train.over(loop.data)
        loop.manager.save()

    rows, _ = loops.resumed(plain, plain, tmp_path, data, "over", 6, save)
    assert rows == loops.uninterrupted(data)[0]


@pytest.mark.parametrize(
    ("size", "words", "left"), [(4, "its shuffle has no seed", 2), (6, "this pass restarts", 2)]
)
def test_a_place_that_means_other_batches_is_warned_of(tmp_path, caplog, size, words, left):
    tf.random.set_seed(None)
    echo = tfmulti.step(lambda x: x)
    first, second = (echo.over(loops.Dataset.range(11).shuffle(11).batch(n)) for n in (4, size))
    next(first)
    tf.train.Checkpoint(at=second).read(tf.train.Checkpoint(at=first).write(tmp_path / "c"))
    assert len(list(second)) == left and words in caplog.text


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_preempted_turns_true_and_stays_so(number):
    assert tfmulti.preempted() is False
    signal.raise_signal(number)
    assert [tfmulti.preempted(), tfmulti.preempted()] == [True, True]


def test_a_fit_with_a_backup_shares_the_signal_with_preempted(tmp_path):
    asks = kit.At("on_train_batch_end", 1, tfmulti.preempted)
    sends = kit.At("on_train_batch_end", 2, lambda: signal.raise_signal(signal.SIGTERM))
    assert kit.fit(built(on(1)), tmp_path, kit.ARRAYS, asks, sends) == 143
    signal.raise_signal(signal.SIGUSR1)
    assert tfmulti.preempted()


def test_preempted_refuses_where_it_would_never_turn_true():
    with pytest.raises(tfmulti.Error, match="whose Python runs only once"):
        tf.function(lambda: tfmulti.preempted(), autograph=False)()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        assert "Only the main thread" in str(thread.submit(tfmulti.preempted).exception())


HANDLER = """
import signal, sys, tfmulti
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("handler")))
while not tfmulti.preempted():
    signal.raise_signal(signal.SIGTERM)
print("saved")
"""


@thorough
def test_the_users_handler_runs_when_the_program_has_saved():
    done = subprocess.run([sys.executable, "-c", HANDLER], capture_output=True, timeout=300)
    assert (done.stdout.split(), done.returncode) == ([b"saved", b"handler"], 0), done.stderr


def test_broadcast_returns_its_argument_in_one_process():
    assert tfmulti.broadcast(value := lambda: 0) is value
