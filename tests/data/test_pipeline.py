"""Arrays and datasets as sources: order, workers' parts and bad arguments."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tfmulti
from tests.data.kit import epoch, flat, worker_epochs
from tfmulti.data import builders
from tfmulti.data.builders import for_worker
from tfmulti.data.sharding import Part

ROWS = list(range(23))
SOURCES = {
    "array": lambda: np.arange(23),
    "dataset": lambda: tf.data.Dataset.range(23),
}
each_source = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)


@given(st.integers(1, 40), st.integers(1, 9), st.integers(0, 200))
def test_parts_tile_a_batch_and_an_epoch(batch_size, count, total):
    parts = [Part(batch_size, index, count) for index in range(count)]
    assert [row for part in parts for row in range(part.start, part.stop)] == [*range(batch_size)]
    assert max(part.size for part in parts) - min(part.size for part in parts) <= 1
    assert sum(part.examples_of(total) for part in parts) == total


@given(st.lists(st.integers(0, 99), min_size=4, max_size=12), st.integers(1, 4))
def test_every_file_has_one_reader_and_every_reader_a_file(sizes, count):
    owned = [Part(8, index, count).files(sizes) for index in range(count)]
    assert sorted(flat(owned)) == [*range(len(sizes))] and all(owned)


@pytest.mark.core
@each_source
def test_yields_global_batches_in_order(source):
    data = tfmulti.dataset(source(), batch_size=10)
    assert epoch(data) == [ROWS[:10], ROWS[10:20], ROWS[20:]]
    assert len(data) == 3


@pytest.mark.core
@each_source
@pytest.mark.parametrize("cache", [False, True])
def test_order_is_new_each_epoch_and_repeats_for_a_seed(source, cache):
    def epochs(seed):
        data = tfmulti.dataset(source(), batch_size=5, shuffle=True, seed=seed, cache=cache)
        assert len(data) == 5
        return [flat(epoch(data)) for _ in range(3)]

    first = epochs(0)
    assert all(sorted(order) == ROWS for order in first)
    assert len({tuple(order) for order in [*first, ROWS]}) == 4
    tf.random.set_seed(9)
    assert epochs(0) == first != epochs(1)


@each_source
def test_without_a_seed_the_order_follows_keras_seed(source):
    def order():
        return epoch(tfmulti.dataset(source(), batch_size=5, shuffle=True))

    keras.utils.set_random_seed(3)
    first, second = order(), order()
    keras.utils.set_random_seed(3)
    assert order() == first != second


@each_source
def test_starting_an_iterator_counts_as_an_epoch(source):
    read, resumed = (tfmulti.dataset(source(), batch_size=5, shuffle=True, seed=1) for _ in "ab")
    epoch(read)
    iter(resumed)
    assert epoch(resumed) == epoch(read)


@each_source
@pytest.mark.parametrize(("batch_size", "count"), [(5, 2), (7, 3), (2, 3)])
def test_unshuffled_parts_join_into_the_one_process_batches(source, batch_size, count):
    def make():
        return tfmulti.dataset(source(), batch_size=batch_size).prefetch(1)

    parts, whole = worker_epochs(make, count), epoch(make())
    assert [flat(flat(part[at : at + 1]) for part in parts) for at in range(len(whole))] == whole


def test_seeded_parts_join_whatever_each_workers_global_seed():
    def make():
        tf.random.set_seed(next(seeds))
        return tfmulti.dataset(np.arange(23), batch_size=6, shuffle=True, seed=4)

    seeds = iter(range(9))
    left, right = worker_epochs(make, 2)
    assert [a + b for a, b in zip(left, right, strict=True)] == epoch(make())


@each_source
@pytest.mark.parametrize("cache", [False, True])
def test_unseeded_workers_see_each_row_once(source, cache):
    def make():
        return tfmulti.dataset(source(), batch_size=7, shuffle=True, cache=cache)

    assert sorted(flat(flat(worker_epochs(make, 3)))) == ROWS


def test_a_source_that_shuffles_itself_is_still_shared_out_exactly():
    def make():
        return tfmulti.dataset(tf.data.Dataset.range(23).shuffle(23, next(seeds)), batch_size=6)

    seeds = iter(range(9))
    assert sorted(flat(flat(worker_epochs(make, 3)))) == ROWS


def test_there_is_no_part_of_what_cannot_be_told_apart():
    noisy = tf.data.Dataset.range(9).shuffle(9).map(lambda _: tf.random.uniform([]))
    generated = tf.data.Dataset.from_generator(lambda: range(9), tf.int64)
    for rows in noisy, generated:
        assert for_worker(tfmulti.dataset(rows, batch_size=4), 0, 2) is None
    assert for_worker(tf.data.Dataset.range(9).batch(4), 0, 2) is None
    assert for_worker(tfmulti.dataset(np.arange(9), batch_size=4).take(1), 0, 2) is None


def test_workers_that_agree_on_a_key_get_parts_of_the_chiefs_batches():
    made = [tfmulti.dataset(np.arange(23), batch_size=6, shuffle=True, seed=s) for s in (None, 4)]
    key = builders.of(made[0]).plan.key
    left, right = (epoch(for_worker(data, index, 2, key)) for index, data in enumerate(made))
    assert [a + b for a, b in zip(left, right, strict=True)] == epoch(made[0])


def test_nests_keep_their_structure_and_rows_stay_together():
    numbers = np.arange(6)
    inputs = {
        "big_endian": numbers.astype(">f4"),
        "text": np.array([f"猫{n}" for n in numbers]),
        "objects": np.array([str(n) for n in numbers], object),
        "tensor": tf.constant(numbers),
        "ragged": tf.ragged.range(numbers),
        "pair": [numbers, numbers > 2],
    }
    x, y = next(iter(tfmulti.dataset((inputs, [*range(6)]), batch_size=6, shuffle=True)))
    order = y.numpy().tolist()
    assert x["big_endian"].numpy().tolist() == x["tensor"].numpy().tolist() == order
    assert [text.decode() for text in x["text"].numpy()] == [f"猫{n}" for n in order]
    assert [int(text) for text in x["objects"].numpy()] == order
    assert x["ragged"].row_lengths().numpy().tolist() == order
    assert x["pair"][1].numpy().tolist() == [n > 2 for n in order]


def test_parse_maps_one_row_and_cache_keeps_its_result():
    calls = []

    def parse(number):
        return tf.numpy_function(lambda n: calls.append(n) or 2 * n, [number], tf.int64)

    data = tfmulti.dataset(np.arange(5), batch_size=3, parse=parse, cache=True)
    assert epoch(data) == epoch(data) == [[0, 2, 4], [6, 8]]
    assert len(calls) == 5


def test_a_memory_map_above_2_gb_is_read_where_it_lies(tmp_path):
    big = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=(3_000_000, 1000))
    data = tfmulti.dataset(big, batch_size=4)
    big[1] = 7  # a copy made above would not see this
    assert next(iter(data))[:, 0].numpy().tolist() == [0, 7, 0, 0]


def test_an_array_lives_as_long_as_its_iterator_and_no_longer():
    array = np.arange(100)
    alive = weakref.ref(array)
    iterator = iter(tfmulti.dataset(array, batch_size=1, shuffle=True))
    del array
    keras.backend.clear_session()
    assert len(list(iterator)) == 100
    kept = np.arange(5)
    tfmulti.dataset(kept, batch_size=1)
    also = weakref.ref(kept)
    del iterator, kept
    gc.collect()
    assert alive() is None and also() is None


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (
            ({"a": np.zeros(3)}, np.zeros(4)),
            {},
            r"(?s)\[0\]\['a'\] has 3 examples.*\[1\] has 4 examples",
        ),
        (np.zeros((0, 2)), {}, "no examples"),
        ([], {}, "no examples"),
        ((np.zeros(3), None), {}, r"source\[1\] is NoneType"),
        ([[1], [1, 2]], {}, "differ in shape"),
        (np.array([1, "a"], object), {}, "dtype object"),
        (np.zeros(3), {"batch_size": 0}, "batch_size is 0"),
        (np.zeros(3), {"batch_size": 2.5}, "batch_size is 2.5"),
        (np.zeros(3), {"seed": "a"}, "seed is 'a'"),
        (np.zeros(3), {"cache": "/tmp/file"}, "True or False"),
        (np.zeros(9), {"validation_split": 20, "subset": "both"}, "validation_split is 20"),
        (np.zeros(9), {"validation_split": "0.2", "subset": "both"}, "such as 0.2"),
        (np.zeros(9), {"validation_split": 0.2}, 'subset is None.*"training"'),
        (np.zeros(9), {"validation_split": 0.2, "subset": "train"}, "subset is 'train'"),
        (np.zeros(9), {"subset": "training"}, "needs a validation_split"),
        (np.zeros(9), {"validation_split": 0.1, "subset": "training"}, "leaves none"),
        (np.zeros(3), {"parse": 1}, "parse is 1"),
        (np.zeros(3), {"image_size": 8}, "folder of images"),
        (".", {"image_size": (8, 8, 3)}, r"\(height, width\)"),
    ],
)
def test_bad_input_is_named(source, options, message):
    with pytest.raises(tfmulti.Error, match=message):
        tfmulti.dataset(source, **{"batch_size": 2, **options})
