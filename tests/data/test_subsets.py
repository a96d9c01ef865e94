"""`validation_split` and `subset`, for every source."""

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import tfmulti
from tests.data.kit import epoch, flat, parse_number, worker_epochs, write_records
from tests.training.kit import LABELS, X, built, on

Dataset = tf.data.Dataset
COUNT = 100


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for number in range(COUNT):
        (folder / f"{number // 50}").mkdir(exist_ok=True)
        Image.new("L", (2, 2), number).save(folder / f"{number // 50}/{number:02}.png")
    files = tmp_path_factory.mktemp("records")
    for at in range(4):
        write_records(files / f"{at}.tfrecord", range(25 * at, 25 * at + 25))
    return {
        "arrays": {"source": np.arange(COUNT)},
        "images": {"source": folder, "image_size": 1, "parse": lambda x, _: x[0, 0, 0]},
        "dataset": {"source": Dataset.range(COUNT)},
        "records": {"source": f"{files}/*", "parse": parse_number},
        "unknown_length": {"source": Dataset.range(COUNT).filter(lambda _: True)},
        "shuffled": {"source": Dataset.range(COUNT).shuffle(COUNT)},
    }


EXACT = ["arrays", "images", "dataset"]


@pytest.mark.parametrize("kind", [*EXACT, "records", "unknown_length", "shuffled"])
def test_subsets_are_disjoint_whole_stable_and_equal_on_all_workers(sources, kind):
    def make(subset, seed=3, **more):
        split = {"validation_split": 0.29, "subset": subset, "seed": seed}
        return tfmulti.dataset(**sources[kind], batch_size=8, **split, **more)

    training, validation = make("both", shuffle=True)
    first, second, held = flat(epoch(training)), flat(epoch(training)), flat(epoch(validation))
    assert first != second and sorted(first) == sorted(second)
    assert sorted(first + held) == [*range(COUNT)] and min(held) < 50 < max(held)
    assert len(held) == 29 if kind in EXACT else 20 < len(held) < 40
    assert kind not in EXACT or (len(training), len(validation), held) == (9, 4, sorted(held))
    parts = worker_epochs(lambda: make("validation", shuffle=True), 2)
    assert sorted(flat(flat(parts))) == sorted(held)
    assert sorted(flat(epoch(make("validation", seed=4)))) != sorted(held)


@pytest.mark.core
def test_the_split_is_the_same_in_every_release_and_needs_no_seed(sources):
    split = {"batch_size": 100, "validation_split": 0.05, "subset": "validation"}
    tf.random.set_seed(8)
    assert epoch(tfmulti.dataset(**sources["arrays"], **split)) == [[8, 12, 18, 58, 67]]
    assert epoch(tfmulti.dataset(**sources["records"], **split)) == [[15, 17, 95]]
    assert tfmulti.dataset(**sources["images"], **split).class_names == ["0", "1"]


def test_a_source_whose_examples_change_is_refused_or_warned_of(caplog):
    split = {"batch_size": 4, "validation_split": 0.5, "subset": "both"}
    noisy = Dataset.range(9).shuffle(9).map(lambda _: tf.random.uniform([]))
    for source in noisy, Dataset.range(9).repeat():
        with pytest.raises(tfmulti.Error, match="cannot recognise"):
            tfmulti.dataset(source, **split)
    generated = Dataset.from_generator(lambda: range(9), tf.int64, [])
    assert sorted(flat(flat(map(epoch, tfmulti.dataset(generated, **split))))) == [*range(9)]
    assert "goes by the content" in caplog.text


@pytest.mark.parametrize("seed", [1, None])
def test_fit_warns_of_subsets_from_two_splits(seed, caplog):
    split = {"source": (X, LABELS), "batch_size": 8, "validation_split": 0.3}
    training = tfmulti.dataset(**split, subset="training", seed=1, shuffle=True)
    validation = tfmulti.dataset(**split, subset="validation", seed=seed)
    built(on(1)).fit(training, validation_data=validation, shuffle=False, verbose=0)
    assert ("examples that were trained on" in caplog.text) == (seed is None)
