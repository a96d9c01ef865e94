"""A backup belongs to the `fit` that wrote it."""

import contextlib
import dataclasses

import numpy as np
import pytest
from keras import callbacks, layers, optimizers

import tfmulti
from tests.checkpoint.kit import At, crash
from tests.training.kit import FIT, LABELS, SPARSE, X, assert_same, built, mlp, net, on, result
from tfmulti.checkpoint import fits, folder

STEP = "on_train_batch_begin"
A = fits.Fit("model", "Adam", {"rate": 1}, "options", "data", 1, 0, [2])
AGAIN = dataclasses.replace(A, start=2)
TUNED = dataclasses.replace(A, settings={"rate": 2}, start=2)
FOLD = dataclasses.replace(A, data="other")


@pytest.mark.parametrize(
    ("fit", "finished", "lineage", "owns"),
    [
        (A, [], [A], True),
        (dataclasses.replace(TUNED, length=[9], data="more"), [], [A], True),
        (dataclasses.replace(A, optimizers="SGD"), [], [A], None),
        (A, [], [A, A], False),
        (A, [A], [A, A], True),
        (A, [A], [A, A, A], False),
        (A, [], [A, TUNED], False),
        (TUNED, [], [A, TUNED], True),  # the script skips what is done
        (FOLD, [], [A, FOLD], True),
        (dataclasses.replace(A, start=7), [], [A, AGAIN], False),  # it has no seed
        (dataclasses.replace(A, start=8), [dataclasses.replace(A, start=7)], [A, AGAIN], True),
    ],
)
def test_a_fit_finds_its_backup_by_its_place_among_those_like_it(fit, finished, lineage, owns):
    assert fits.owns(fit, finished, lineage) is owns


def small(**options):
    return built(on(1), **{"optimizer": optimizers.Adam, **options})


def fine_tuning(listed):
    model = small()
    for frozen, rate in (True, 0.01), (False, 0.001):
        model.layers[0].trainable = not frozen
        model.compile(optimizers.Adam(rate), SPARSE)
        model.fit(X, LABELS, **FIT, callbacks=listed())
    return [model]


def thrice(listed):
    model = small()
    for _ in range(3):
        model.fit(X, LABELS, **FIT, callbacks=listed())
    return [model]


def folds(listed):
    models = [small() for _ in range(3)]
    for at, model in enumerate(models):
        model.fit(np.roll(X, at, 0), LABELS, **FIT, callbacks=listed())
    return models


def run(program, path, stop=None, *, one_object=False, **options):
    """The models' weights unless the run was stopped, and the number of steps that it began."""

    def backup():
        return callbacks.BackupAndRestore(path, save_freq=1, **options)

    only, counter = backup(), At(STEP, stop, crash)
    with contextlib.suppress(KeyboardInterrupt):
        models = program(lambda: [only if one_object else backup(), counter])
        return {
            f"{n} {k}": v for n, m in enumerate(models) for k, v in result(m).items()
        }, counter.calls
    return None, counter.calls


def param(*values, mark):
    return pytest.param(*values, marks=getattr(pytest.mark, mark))


@pytest.mark.parametrize(
    ("program", "stops", "left", "options", "new_process"),
    [
        # Each fit has 6 steps. The last run goes on with the first fit, and then with the second.
        param(fine_tuning, [11, 3], 4 + 2, {}, True, mark="core"),
        param(thrice, [17, 11, 2], 5 + 2 + 2, {"one_object": True}, False, mark="slow"),
        param(thrice, [9, 8], 0 + 0 + 3, {"delete_checkpoint": False}, False, mark="thorough"),
        param(thrice, [9, 8], 0 + 0 + 3, {"delete_checkpoint": False}, True, mark="thorough"),
        param(fine_tuning, [11, 3], 4 + 2, {"double_checkpoint": True}, False, mark="thorough"),
        param(folds, [17, 11], 6 + 2 + 2, {}, False, mark="thorough"),
    ],
)
def test_each_fit_resumes_its_own_backup(tmp_path, program, stops, left, options, new_process):
    want = run(program, tmp_path / "whole")[0]
    for stop in stops:
        assert run(program, tmp_path / "backup", stop, **options)[0] is None
        if new_process:
            folder._at.cache_clear()
    got, steps = run(program, tmp_path / "backup", **options)
    assert steps == left
    assert_same(got, want, 1e-6)
    assert (tmp_path / "backup").exists() == ("delete_checkpoint" in options)


def train(model, path, *more, double=False, **options):
    backup = callbacks.BackupAndRestore(path, double_checkpoint=double)
    with contextlib.suppress(KeyboardInterrupt):
        return model.fit(X, LABELS, **{**FIT, **options}, callbacks=[backup, *more]).epoch


def test_a_second_fit_is_tried_again_on_the_same_model_and_with_more_epochs(tmp_path):
    model = small()
    train(model, tmp_path / "backup")
    assert train(model, tmp_path / "backup", At(STEP, 5, crash)) is None
    assert train(model, tmp_path / "backup", At(STEP, 5, crash), epochs=4) is None
    assert train(model, tmp_path / "backup", epochs=4) == [2, 3]
    assert int(model.optimizer.iterations) == 6 * 3
    assert train(model, tmp_path / "backup") == [0, 1]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved")
    train(small(), path, At(STEP, 7, crash), double=True, epochs=3)
    return {file.name: file.read_bytes() for file in path.iterdir()}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"optimizer": optimizers.AdamW}, "another optimizer: it has Adam, and this fit AdamW"),
        ({"optimizer": lambda: optimizers.Adam(amsgrad=True)}, "another optimizer"),
        ({"build": lambda: mlp(layers.Dense(6))}, "another model"),
        ({"build": lambda: net(layers.Dense(7, "tanh"))}, r"another model.*\(4, 6\).*\(4, 7\)"),
        ({"build": lambda: net(layers.Dense(6, "relu"))}, r"another model.*tanh.*relu"),
        ({"share": 0.9}, "truncated"),
        ({"share": 0}, "truncated"),
    ],
)
def test_a_backup_that_does_not_fit_is_refused_and_left_as_it_is(tmp_path, saved, options, cause):
    options, content = dict(options), saved["latest.weights.h5"]
    content = content[: int(len(content) * options.pop("share", 1))]
    (file := tmp_path / "latest.weights.h5").write_bytes(content)
    before = result(model := small(**options))
    for _ in range(2):
        with pytest.raises(tfmulti.Error, match=f"{file} is .*{cause}"):
            train(model, tmp_path)
    assert file.read_bytes() == content
    assert_same(result(model), before, 0)


def test_a_double_checkpoint_stands_in_and_changes_are_told(tmp_path, saved, caplog):
    for name, content in saved.items():
        (tmp_path / name).write_bytes(content[:99] if name.endswith(".h5") else content)
    model = small(optimizer=lambda: optimizers.Adam(0.5))
    assert train(model, tmp_path, double=True, epochs=4) == [1, 2, 3]
    assert "is damaged" in caplog.text and "was 0.001 and is now 0.5" in caplog.text
