"""One program for all GPUs: compiled once, checked first, and never waited for in vain."""

import dataclasses
import os
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfmulti
from tests.gpu_path.kit import each_step, on, peaks, repeated
from tests.gpu_path.test_processes import run
from tests.gpu_path.test_recovery import assert_intact, marked
from tests.null_driver import A100, GIB, Gpu, record
from tests.training.kit import LABELS, TOKENS, X, built, embedded, mlp, net
from tfmulti.compat.state import variables
from tfmulti.devices import shards
from tfmulti.devices.xla import compile_cache, team, teams, value_check
from tfmulti.diagnosis.bench import windows
from tfmulti.diagnosis.child import Outcome
from tfmulti.diagnosis.self_test import checks, networks, reporting
from tfmulti.partition.lowering import launching


def inside(gpus=2, **settings):
    return on(gpus, xla_collectives=True, **settings)


def normalized():
    return mlp(layers.BatchNormalization(), layers.Dropout(0.5))


def ran_inside(model):
    return [each.summary.inside_xla for each in model.train_function.program.partitioned]


def complaints(log):
    """TensorFlow's errors and warnings, but not that a batch has waited for a slow compilation."""
    lines = (line for line in log.splitlines() if "STARVATION" not in line)
    return [line for line in lines if line.startswith(("E0000", "W0000"))]


@pytest.fixture
def compilations(monkeypatch):
    """For each first call of a step, how many executables XLA has made."""
    counts, usual = {}, compile_cache.files_of

    def files_of(functions):
        counts[frozenset(functions)] = len(files := usual(functions))
        return files

    monkeypatch.setattr(compile_cache, "files_of", files_of)
    return counts.values()


def test_each_stretch_is_compiled_once_for_all_gpus(compilations):
    model = built(on(3), lambda: embedded(layers.Dropout(0.5), layers.Flatten()))
    model.train_on_batch(TOKENS[:9], LABELS[:9])
    assert list(compilations) == [3]  # gradients, update and metrics


def test_draws_without_a_seed_are_compiled_for_each_gpu():
    """XLA puts their seed into the executable."""
    model = built(on(3), lambda: net(layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)))))
    model.train_on_batch(X[:9], LABELS[:9])
    definitions = model.train_function.program.partitioned[0].definitions
    assert sum(any("Random" in n.op for n in each.node_def) for each in definitions) == 3


def test_a_users_own_function_is_not_shared():
    with on(2)():
        draw = tf.function(lambda: tf.random.normal([3]), jit_compile=True)
    caches = list(compile_cache._caches().by_device.values())[:2]
    before = [len(os.listdir(cache.own)) for cache in caches]
    for gpu in ("GPU:0", "GPU:1"):
        with tf.device(gpu):
            draw()
    assert [len(os.listdir(cache.own)) - 1 for cache in caches] == before


@pytest.mark.parametrize("shard", ["none", "optimizer", "weights"])
def test_a_step_is_one_program_that_reads_nothing_back(shard, compilations, collectives, capfd):
    with mock.patch.object(shards, "SMALLEST", 6):
        model = built(inside(3, shard=shard), normalized, keras.optimizers.Adam)
        calls = each_step(model, repeated(X[:9], LABELS[:9]), 3)
    assert ran_inside(model) == [True]
    assert list(compilations) == [1]
    assert calls["to_host"] == calls["waits"] == [0, 0, 0]
    kinds = {each.operation for each in collectives()}
    assert ({"reduce-scatter", "all-gather"} <= kinds) == (shard != "none")
    assert complaints(capfd.readouterr().err) == []


def test_steps_leave_no_threads_behind():
    model, data = built(inside(), normalized), repeated(X[:8], LABELS[:8])
    model.fit(data, steps_per_epoch=2, verbose=0)
    before = len(os.listdir("/proc/self/task"))
    model.fit(data, steps_per_epoch=200, verbose=0)
    assert len(os.listdir("/proc/self/task")) < before + 100


def test_towers_keep_one_order_for_batches_of_any_size(collectives):
    def towers():
        x = keras.Input((4,))
        ends = [layers.BatchNormalization()(layers.Dense(width)(x)) for width in (2, 5, 40)]
        ends[0] = layers.BatchNormalization()(layers.Dense(7)(ends[0]))
        return keras.Model(x, layers.Dense(3, "softmax")(layers.Concatenate()(ends)))

    model = built(inside(), towers)
    for size in (2, 3, 1, 2):
        model.train_on_batch(X[:size], LABELS[:size])
        assert bool(collectives()) == (size > 1)  # which compares the ranks
    assert ran_inside(model) == [True, False, False]


def test_the_room_that_is_asked_for_is_what_the_program_takes():
    model = built(inside(), lambda: net(layers.Dense(4096), layers.BatchNormalization()))
    batch = np.zeros((2048, 4), "float32"), np.zeros(2048)
    model.train_on_batch(*batch)
    with mock.patch.object(team.Team, "require_room") as require_room:
        taken = peaks(lambda: model.train_on_batch(*batch))
    assert require_room.call_args.args[0] == pytest.approx(taken.max(), rel=0.02)


@pytest.mark.parametrize("hidden", [[], [layers.BatchNormalization]])
def test_an_rnns_loops_are_compiled(hidden):
    model = built(inside(), lambda: net(layers.SimpleRNN(3), *(h() for h in hidden), shape=(9, 2)))
    calls = each_step(model, repeated(np.zeros((8, 9, 2), "float32"), LABELS[:8]))
    assert calls["to_host"] == [0, 0]
    step = model.train_function.program.partitioned[0].definitions[-1]
    assert "While" not in {node.op for node in step.node_def}


def test_find_batch_size_keeps_working():
    model = built(inside(), normalized)
    assert tfmulti.find_batch_size(model, (X, LABELS), limit=2) == 2
    model.train_on_batch(X[:2], LABELS[:2])
    assert ran_inside(model) == [True]


def test_the_check_finds_wrong_sums(machine):
    assert value_check.fault(machine.uuids) == "an all-reduce gave wrong numbers"


def test_the_check_gives_up_on_a_hang(machine, monkeypatch):
    (machine.folder / "nccl-stuck").touch()
    monkeypatch.setattr(value_check, "TIMEOUT", 3)
    assert value_check.fault(machine.uuids) == "it did not end within 3 s"


def test_after_a_failed_check_the_step_runs_in_stretches():
    with mock.patch("tfmulti.devices.xla.teams._fault", return_value="a sum was wrong"):
        model = built(on(2, xla_collectives="auto"), normalized)
        assert (
            "a sum was wrong" in tfmulti.explain(model, (X, LABELS), batch_size=8).why_outside_xla
        )


def test_a_first_step_whose_copies_differ_is_undone_on_the_gpus(monkeypatch):
    monkeypatch.setattr(teams, "_fault", lambda _: "")
    model = built(on(2, xla_collectives="auto"), lambda: net(layers.BatchNormalization()))
    state, values = marked(model.weights)
    usual = team.Team.run

    def spoiling(*arguments):
        results = usual(*arguments)
        for variable in state:
            for number, copy in enumerate(variables.copies(variable)):
                copy.assign(np.full(copy.shape, number, "float32"))
        return results

    monkeypatch.setattr(team.Team, "run", spoiling)
    with (
        mock.patch.object(launching.InStretches, "__call__", side_effect=NotImplementedError),
        pytest.raises(NotImplementedError),  # since stretches would leave noise here
    ):
        model.train_on_batch(X[:8], LABELS[:8])
    assert_intact(state, values)
    assert "differed after a step" in checks._why_it_ran_outside(model)


def test_the_self_test_times_both_ways(monkeypatch):
    """Nothing computes here, so no check could pass. The replay tests run those inside XLA."""
    told, ways, usual = {}, [], checks._examples_a_second
    subject = dataclasses.replace(networks.COMPARED["CNN with batch norm"], width=1)

    def timed(model, *rest):
        speed = usual(model, *rest)
        is_ours = len(ways) in (1, 2)
        ways.append(checks._why_it_ran_outside(model) if is_ours else None)
        return speed

    monkeypatch.setattr(checks, "tell", told.update)
    monkeypatch.setattr(windows, "tell", told.update)
    monkeypatch.setattr(checks, "_examples_a_second", timed)
    monkeypatch.setattr(checks, "_SECONDS", 0)
    monkeypatch.setattr(networks, "timed", lambda on_gpus: {"CNN": subject})
    for check in ("_collective", "_compared"):
        monkeypatch.setattr(checks, check, lambda *_, **__: (True, ""))
    checks.main({"devices": [0, 1], "xla_collectives": True})
    report = reporting.judge(Outcome(told, "", ""))
    assert (report.ok, report.why_outside_xla) == (True, "")
    assert [each["check"] for each in report.checks[-2:]] == list(networks.INSIDE_XLA)
    assert list(report.speeds["CNN"]) == ["one", "tfmulti", "outside_xla", "stock"]
    assert ways[1:3] == ["", "xla_collectives is False"]
    assert "xla_collectives=False" in str(report)


NORMALIZED = """
    def normalized(width=6):
        return net(keras.layers.Dense(width), keras.layers.BatchNormalization())

    def ran_inside(model):
        return [each.summary.inside_xla for each in model.train_function.program.partitioned]
"""


def test_auto_passes_its_check_and_the_log_is_clean_with_a_dgx_1s_links(machine, monkeypatch):
    machine.set(*[A100()] * 8)
    (machine.folder / "dgx-1").touch()
    (machine.folder / "values").touch()
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", "1")
    text = """
    from tfmulti.devices.xla import teams

    for options in ({"xla_collectives": "auto"}, {"devices": [1, 6, 7], "xla_collectives": True}):
        model = built(lambda: tfmulti.scope(**options), normalized)
        model.train_on_batch(np.zeros((24, 4)), np.zeros(24))
        print(ran_inside(model))
    print(*teams._team(tuple(f"/device:GPU:{i}" for i in range(8)), True).order)
    """
    done = run(machine.folder, NORMALIZED + text)
    assert done.stdout.splitlines() == ["[True]", "[True]", "0 1 2 3 7 4 5 6"], done.stderr
    assert complaints(done.stderr) == []
    record.take_collectives(machine.folder)


def test_unlike_gpus_share_no_executable(machine):
    machine.set(A100(), Gpu("Null A100", capability=86))
    text = """
    model = built(lambda: tfmulti.scope(xla_collectives=True, devices="all"), normalized)
    model.train_on_batch(X[:8], LABELS[:8])
    print(tfmulti.explain(model, (X, LABELS), batch_size=8).why_outside_xla)
    """
    assert "cannot share an executable" in run(machine.folder, NORMALIZED + text).stdout


@pytest.mark.parametrize(
    ("gpu", "shard"),
    [
        (1, "none"),
        pytest.param(0, "none", marks=pytest.mark.thorough),
        pytest.param(1, "weights", marks=pytest.mark.thorough),
    ],
)
def test_one_full_gpu_is_an_error_and_never_a_hang(machine, gpu, shard):
    """At first the check for room finds it. Then the GPU fills up just after that check."""
    machine.set(*[A100(total=GIB)] * 2)
    (machine.folder / "values").touch()
    text = f"""
    from tests.gpu_path.test_recovery import marked
    from tfmulti.devices.xla import team

    def fill():
        with tf.device("GPU:{gpu}"):
            return [tf.raw_ops.Empty(shape=[5 << 20], dtype=tf.float32) for _ in range(22)]

    def fails(model):
        try:
            model.fit(x, y, batch_size=len(x), verbose=0)
        except tf.errors.ResourceExhaustedError as error:
            print(" ".join(str(error).split()))

    x, y = np.zeros((2 * 6000, 4), "float32"), np.zeros(2 * 6000)
    scope = lambda: tfmulti.scope(xla_collectives=True, shard="{shard}")
    first, second = (built(scope, lambda: normalized(8192)) for _ in "ab")
    second.fit(x, y, batch_size=len(x), verbose=0)
    _, values = marked(second.weights) if "{shard}" == "none" else (None, None)
    held = fill()
    fails(first)
    first.train_on_batch(x[:8], y[:8])
    print(ran_inside(first))

    team.Team.require_room = lambda *_: None
    fails(second)
    fails(second)
    try:
        second.save("{machine.folder}/last.keras")
    except tf.errors.FailedPreconditionError as error:
        print("lost when a GPU failed" in str(error))
    else:
        with tf.device("CPU:0"):
            saved = keras.saving.load_model("{machine.folder}/last.keras", compile=False)
        print(all(map(np.array_equal, saved.get_weights(), values)))
    """
    early, ways, late, again, saved = run(machine.folder, NORMALIZED + text).stdout.splitlines()
    assert early.startswith("A GPU ran out of memory in fit")
    assert ways == "[False, True]"
    assert "xla_collectives=False" in late
    assert again == late
    assert ("model.save" in late, saved) == (shard == "none", "True")
    for file in machine.folder.glob("*.rank"):
        file.unlink()
