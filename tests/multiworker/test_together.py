"""Two and three real workers on loopback. Each job runs many scenarios, to share its start."""

import errno
import importlib.util
import re

import numpy as np
import pytest

from tests.multiworker import kit
from tests.multiworker.scenarios import IDS, SOURCES, with_drawn_numbers
from tests.training.cases import CASES
from tests.training.kit import X, assert_same, plain, trained

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("together")]  # they share their jobs

OF_TWO = [
    "uneven@1",
    "seeded_shuffle@1",
    "steps_per_execution@1",
    "batch_norm@2",
    "contrastive@2",
    "sparse_gradients@2",
]
OF_THREE = ["on_batch@1"]
SOURCES_OF_THREE = ["unseeded_shuffle", "unequal_generators", "ours"]
OTHERS = [
    "shuffled_before_shard",
    "unclear_items",
    "own_predictions",
    "chiefs_text_and_ragged",
    "unseeded_weights",
    "decisions",
    "own_numbers",
    "own_ops",
    "chiefs_prints",
    "own_padding",
    "iterators_in_steps",
    "different_paths",
    "unequal_devices",
    "harmless_errors",
    "failed_save",
    "files",
]
HAS_TENSORBOARD = importlib.util.find_spec("tensorboard") is not None


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return kit.job(tmp_path_factory.mktemp("two"), 2, [*OF_TWO, *SOURCES, *OTHERS])


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    return kit.job(tmp_path_factory.mktemp("three"), 3, [*OF_THREE, *SOURCES_OF_THREE, "stuck"])


def cases(of_two, of_three):
    core = [pytest.param("three", name, marks=pytest.mark.core) for name in of_three]
    return [("two", name) for name in of_two] + core


def test_the_job_ends_well(two):
    assert two.process.returncode == 0, two.process.stderr[-6000:]
    assert "worker 1 of 2" in two.process.stderr


@pytest.mark.parametrize(("job", "name"), cases(OF_TWO, OF_THREE))
def test_every_worker_gets_the_result_of_one_process(request, job, name):
    want = CASES[name.partition("@")[0]](plain)
    for got in request.getfixturevalue(job)(name):
        assert_same(got, want)


@pytest.mark.parametrize(("job", "name"), cases(SOURCES, SOURCES_OF_THREE))
def test_each_row_comes_once_an_epoch(request, job, name):
    for tallies in request.getfixturevalue(job)(name):
        np.testing.assert_array_equal(tallies, np.ones((3, len(IDS))))


def test_data_that_differs_is_reported(two):
    assert "take turns" in two.process.stderr


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("shuffled_before_shard", "shuffled before its `shard`"),
        ("unclear_items", r'(?s)Python code.*worker_data="same".*worker_data="own"'),
        ("own_ops", "computes something else on each worker"),
        ("different_paths", r"worker 0 \(.*\) reached evaluate .* worker 1 \(.*\) reached predict"),
        ("unequal_devices", r"worker 0 \(.*\) has 2 CPUs\n.*worker 1 \(.*\) has 1 CPU\n"),
    ],
)
def test_all_workers_refuse(two, name, words):
    for message in two(name):
        assert re.search(words, message), message


def test_an_iterator_in_a_step_must_give_all_workers_the_same(two):
    for found in two("iterators_in_steps"):
        for (equal, chiefs, refusal), want in zip(found, (IDS[:12].sum(), IDS.sum()), strict=True):
            assert equal == chiefs == want
            assert "different data from an iterator" in refusal


def test_a_worker_gets_the_predictions_for_its_own_rows(two):
    for predictions, want in two("own_predictions"):
        for got in predictions:
            np.testing.assert_allclose(got, want, atol=1e-6)


def test_text_ragged_and_sparse_rows_travel(two):
    first, second = two("chiefs_text_and_ragged")
    for lengths, other in zip(first, second, strict=True):
        np.testing.assert_array_equal(lengths, other)
        np.testing.assert_array_equal(np.sort(lengths, 0), np.stack([IDS] * 3, 1))


def test_unseeded_workers_end_with_equal_variables(two):
    np.testing.assert_array_equal(*two("unseeded_weights"))


def test_all_workers_train_with_the_chiefs_numbers(two):
    np.random.seed(0)
    want = with_drawn_numbers(plain)
    for got in two("own_numbers"):
        np.testing.assert_allclose(got, want, atol=1e-6)
    assert "holds other numbers on each worker" in two.process.stderr


def test_the_chief_alone_may_print(two):
    np.testing.assert_allclose(two("chiefs_prints"), np.full((2, 2), X.sum()), rtol=1e-5)
    assert "printed with more=False" in two.process.stderr
    assert two.process.stderr.count("[worker 0] tfmulti: WARNING: The step step prints") == 1


def test_parts_of_a_batch_are_padded_with_the_users_value_or_refused(two):
    for loss, message in two("own_padding"):
        assert loss == np.mean([1 - 3, 2 - 2, 3 - 1, 4])
        assert "cannot know which value you pad with" in message


def test_one_worker_stops_all_and_the_chief_sets_the_rate(two):
    first, second = two("decisions")
    assert first[:2] == second[:2] == (5, 0.125)
    np.testing.assert_array_equal(first[2], second[2])


def test_training_goes_on_after_errors_that_keep_nobody_waiting(two):
    for got in two("harmless_errors"):
        assert_same(got, trained(plain))


def test_a_save_that_fails_on_the_chief_raises_everywhere_and_training_goes_on(two):
    chief, other = two("failed_save")
    assert chief[0] == other[0] == errno.ENOENT
    assert re.match(r"The save failed on worker 0 .*no such folder", other[1])
    assert chief[2] == other[2]


def test_only_the_chief_shows_and_writes(two):
    chief, other = two("files")
    assert (chief[0], other[0]) == (True, False)
    assert chief[1] == other[1] < np.inf
    np.testing.assert_array_equal(other[2], chief[3])  # it loaded what the chief had just saved
    written = {path.name for path in (two.folder / "files-0").iterdir()}
    names = {"best", "log.csv", "backup", "model.keras", "model.weights.h5", "alone.keras"}
    assert written == names | ({"board"} if HAS_TENSORBOARD else set())
    assert not list((two.folder / "files-1").iterdir())
    assert re.findall(r"(\[.*\]) Epoch \d/2", two.process.stdout) == ["[worker 0]"] * 2


@pytest.mark.thorough
def test_killed_workers_resume_to_the_weights_of_an_uninterrupted_run(tmp_path_factory):
    whole = kit.job(tmp_path_factory.mktemp("whole"), 2, ["uninterrupted"])
    job = kit.job(tmp_path_factory.mktemp("killed"), 2, ["killed"], "--max_restarts=2")
    for (epochs, weights), (_, want) in zip(job("killed"), whole("uninterrupted"), strict=True):
        assert epochs == [3, 4]
        np.testing.assert_array_equal(weights, want)
    assert job.process.returncode == 0
    assert re.findall(r"Resuming after epoch (\d)", job.process.stderr) == ["1", "3"]
    assert re.findall(r"Worker (\d) was ended by signal 9", job.process.stderr) == ["1", "0"]


@pytest.mark.core
def test_a_stuck_worker_is_named(three):
    for message in three("stuck")[:2]:
        assert re.match(
            r"Waited 8 s for worker 2 \(127\S*\), which is stuck.*peer_timeout", message
        )
