"""Two workers use each example once, or say what is unclear, under each `worker_data`."""

import functools
import subprocess

import numpy as np
import pytest

from tests.multiworker import kit
from tests.multiworker.inputs import IDS, INPUTS, ONCE
from tests.null_driver import TFMULTI
from tests.training.kit import X

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("worker_data")]  # all share one job

SETTINGS = ["auto", "same", "own"]
GIVEN = [(name, setting) for name, (_, wanted) in INPUTS.items() for setting in wanted]
LOOPED = [each for each in GIVEN if each[0] in ("own_generator", "unnamed_files", "own_table")]
NAMES = [
    *(f"tally-{name}-{setting}" for name, setting in GIVEN),
    *(f"over-{name}-{setting}" for name, setting in LOOPED),
    *(f"{kind}-{setting}" for kind in ("calls", "predictions") for setting in SETTINGS),
    *("one_batch-1", "one_batch-2", "later", "drawing_generators", "shuffled_loop"),
    *("vocabularies", "draws", "own_folders", "disagreeing"),
]


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    program = ["-m", "tests.multiworker.inputs", str(folder), *NAMES]
    command = [*TFMULTI, "launch", "--workers=2", "--devices=cpu", "--", *program]
    done = subprocess.run(
        command, env=kit.environment(), capture_output=True, text=True, timeout=900
    )
    read = functools.partial(kit.results, folder, 2, done.stdout + done.stderr)
    read.said = done.stderr
    return read


@pytest.mark.parametrize(("name", "setting"), GIVEN)
def test_fit_validation_and_evaluate(two, name, setting):
    want = INPUTS[name][1][setting]
    for results, steps in two(f"tally-{name}-{setting}"):
        if isinstance(want, str):
            assert all(want in message for message in results), results
            assert steps == 0
        else:
            np.testing.assert_array_equal(results, [want] * 5)


@pytest.mark.parametrize(("name", "setting"), LOOPED)
def test_a_step_over_a_dataset(two, name, setting):
    want = INPUTS[name][1][setting]
    for told, seen in two(f"over-{name}-{setting}"):
        assert (want if isinstance(want, str) else "not refused") in told
        np.testing.assert_array_equal(seen, 0 if isinstance(want, str) else want)


def test_own_batches_in_one_call(two):
    for refused, same, own in zip(*(two(f"calls-{each}") for each in SETTINGS), strict=True):
        assert all('worker_data="same"' in each and '"own"' in each for each in refused)
        np.testing.assert_array_equal(same, [IDS % 2 == 0] * 3)
        np.testing.assert_array_equal(own, [ONCE] * 3)


@pytest.mark.parametrize("devices", [1, 2])
def test_own_batches_form_one_batch_and_are_never_padded(two, devices):
    for sums, told in two(f"one_batch-{devices}"):
        np.testing.assert_allclose(sums, [X.cumsum(0)] * 4, atol=1e-5)
        assert "cannot know which value you pad with" in told


@pytest.mark.parametrize("setting", SETTINGS)
def test_each_worker_gets_its_own_predictions(two, setting):
    for predictions, want in two(f"predictions-{setting}"):
        np.testing.assert_allclose(predictions, [want] * 4, atol=1e-6)


def test_batches_that_differ_later_are_refused_before_their_step(two):
    for told, steps in two("later"):
        assert "differ from number 3 on" in told and steps == 2


def test_equal_data_that_is_said_to_be_own_gets_a_warning(two):
    assert "all gave the same batch" in two.said


def test_generators_that_draw_from_the_global_state_stay_equal(two):
    assert two("drawing_generators") == [len(IDS)] * 2


def test_an_unseeded_shuffle_is_equal_on_the_workers_and_new_in_each_epoch(two):
    (first, second), others = two("shuffled_loop")
    np.testing.assert_array_equal([first, second], others)
    assert sorted(first) == list(IDS) and list(first) != list(second)


def test_workers_draw_alike_from_their_launch_and_from_the_scopes_start(two):
    chief, other = two("draws")
    assert chief == other


def test_vocabularies_that_differ_are_refused(two):
    for messages in two("vocabularies"):
        assert all("has a look-up table" in message for message in messages), messages


def test_checkpoints_load_from_a_folder_that_each_worker_has_named(two):
    for worker, (loaded, want, has_folder) in enumerate(two("own_folders")):
        np.testing.assert_equal(loaded, want)
        assert has_folder == (worker == 0)


def test_workers_must_agree_on_the_setting(two):
    for message in two("disagreeing"):
        assert "worker_data=own" in message and "worker_data=same" in message
