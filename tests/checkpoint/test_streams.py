"""A stream goes on where it stopped: by its iterator's checkpoint, or by a whole replay."""

import keras
import pytest
import tensorflow as tf

from tests.checkpoint.kit import At, crash, example, fit, outcome
from tests.training.kit import ROWS, assert_same, built, on, result
from tfmulti.compat import iterators

Dataset = tf.data.Dataset
pytestmark = pytest.mark.filterwarnings("ignore:.*(ran out of data|`shuffle=True` was passed)")


def numbers():
    return Dataset.range(ROWS)


def jitter(number):
    return (number + tf.random.uniform([], 0, 9, tf.int64)) % ROWS


def nested():
    def part(at):
        return Dataset.range(at, ROWS, 4).shuffle(3)

    return Dataset.range(4).shuffle(4).interleave(part, 2, num_parallel_calls=2).shuffle(5)


PIPELINES = {
    "batched_first": lambda: numbers().shuffle(9).batch(6).repeat(),
    "repeated_first": lambda: numbers().shuffle(9).repeat().batch(6).prefetch(2),
    "nested": lambda: nested().batch(6).repeat(),
    "joined": lambda: numbers().shuffle(9).concatenate(numbers().shuffle(9)).repeat().batch(6),
    "mixed": lambda: Dataset.sample_from_datasets([nested().repeat(), numbers().repeat()]).batch(6),
    "ragged": lambda: numbers().map(tf.range).shuffle(9).repeat().ragged_batch(3),
}


@pytest.mark.core
@pytest.mark.parametrize("name", PIPELINES)
def test_a_cursor_that_has_read_ahead_is_saved_at_the_element_in_use(name):
    def opened(saved=None):
        keras.utils.set_random_seed(1)
        dataset = PIPELINES[name]()
        cursor = iterators.Cursor(dataset)
        if saved:
            cursor.restore(saved)
        return cursor, iterators.reader(cursor.noted(), tf.nest.flatten, -1), dataset

    def read(reader, count):
        return [str(next(reader)) for _ in range(count)]

    want, (cursor, reader, dataset) = read(opened()[1], 30), opened()
    traits, got, saves = iterators.traits(dataset), read(reader, 2), []
    assert traits.can_be_saved
    for _ in range(8):
        got += read(reader, 1)
        cursor.use(1)
        saves.append(cursor.save(traits.shuffles))
    assert got == want[:10]
    assert name == "joined" or sum(saved is not None for saved in saves) >= 7
    for used, saved in enumerate(saves, 1):
        if saved:
            assert read(opened(saved)[1], 20) == want[used : used + 20]


def counted():
    count = tf.Variable(0, dtype=tf.int64)
    return lambda number: count.assign_add(number)


def in_python(number):
    return tf.ensure_shape(tf.py_function(lambda n: n, [number], tf.int64), [])


@pytest.mark.parametrize(
    ("make", "is_saved", "is_separate"),
    [
        (lambda: numbers().shuffle(3).map(example).batch(2), True, True),
        (lambda: numbers().shuffle(3).repeat(2), True, False),
        (lambda: numbers().map(jitter), False, True),
        (lambda: numbers().map(jitter, 2), True, True),
        (lambda: numbers().cache().shuffle(3), False, True),
        (lambda: numbers().map(in_python), False, False),
        (lambda: Dataset.from_generator(list, tf.int64), False, False),
        (lambda: numbers().map(counted()), False, False),
    ],
)
def test_what_a_pipeline_depends_on_is_read_from_it(make, is_saved, is_separate):
    keras.utils.set_random_seed(1)
    traits = iterators.traits(make())
    assert (traits.can_be_saved, traits.has_separate_passes) == (is_saved, is_separate)


def data(source, **options):
    return lambda: {"x": source().map(example).batch(6), **options}


# The data, and for how many steps a replay of four epochs reads it.
STREAMS = {
    "endless": (data(lambda: nested().repeat(), steps_per_epoch=5), 0),
    "finite": (data(lambda: numbers().shuffle(9), steps_per_epoch=3), 2),
    "long": (data(lambda: numbers().shuffle(9).repeat(9), steps_per_epoch=5), 0),
    "drawn": (data(lambda: numbers().repeat().map(jitter), steps_per_epoch=5), 20),
    "python": (data(lambda: numbers().shuffle(9).map(in_python)), 16),
    "passes": (data(lambda: numbers().shuffle(9).shuffle(9).map(jitter)), 4),
    "passes_of_unknown_length": (data(nested), 5 + 3),
    "cached": (data(lambda: numbers().shuffle(9).cache().shuffle(9)), 4 + 3),
}


@pytest.mark.parametrize(
    ("name", "devices"),
    [
        pytest.param(name, n, marks=() if (name, n) == ("endless", 1) else pytest.mark.thorough)
        for name in STREAMS
        for n in (1, 3)
    ],
)
def test_a_run_ends_as_an_uninterrupted_one_and_reads_no_more_than_it_must(
    tmp_path, name, devices, monkeypatch, capsys
):
    monkeypatch.setenv("TFMULTI_REHEARSE", str(devices > 1))
    make, needed = STREAMS[name]
    reads = []
    monkeypatch.setattr("tfmulti.checkpoint.progress.Progress.replayed", lambda _: reads.append(1))

    def run(*more):
        fit(model := built(on(devices, offload=False)), tmp_path, make(), *more, epochs=6)
        return model

    want = run()
    run(At("on_epoch_begin", 5, crash))
    resumed = run()
    assert resumed.history.epoch == [4, 5]
    assert_same(result(resumed), result(want), 1e-6)
    assert len(reads) == needed
    assert ("s/batch" in capsys.readouterr().out) == bool(needed)


@pytest.mark.slow
@pytest.mark.parametrize("step", [7, 10])
def test_a_stream_that_stops_inside_an_epoch_or_after_its_last_step_keeps_its_logs(
    tmp_path, step, caplog
):
    def run(*more):
        model = built(on(2), metrics=["accuracy"])
        given = {"x": numbers().shuffle(9).repeat().map(example).batch(5), "steps_per_epoch": 5}
        fit(model, tmp_path, given, *more)
        return model

    want = run()
    run(At("on_train_batch_end", step))
    assert_same(outcome(run()), outcome(want, 1), 1e-6)
    assert "Resuming" in caplog.text and "Replaying" not in caplog.text
