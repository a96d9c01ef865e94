import contextlib
import json
import sys
import textwrap

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfmulti
from tests.diagnosis.kit import arrays, net, repeated, scope
from tests.null_driver import Gpu, command
from tfmulti.diagnosis.bench import fit_timing, loop_timing, plot, runs, windows
from tfmulti.diagnosis.bench.scaling import Point, Scaling
from tfmulti.hardware import limits

QUICK = ("--steps=2", "--repeats=2")
PARTS = """
import tempfile, time, keras, numpy as np, tensorflow as tf
x = np.ones((64, 8), "float32")
def build():
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8)])
    model.compile("sgd", "mse")
    return model
"""


@pytest.fixture
def run(tmp_path):
    """Bench a script that imports a module beside it."""

    def run(text, *arguments):
        (tmp_path / "parts.py").write_text(PARTS)
        (tmp_path / "my train.py").write_text("from parts import *\n" + textwrap.dedent(text))
        (tmp_path / "work").mkdir()
        arguments = [tmp_path / "my train.py" if word == "SCRIPT" else word for word in arguments]
        return command("bench", *QUICK, *arguments, cwd=tmp_path / "work", timeout=900)

    return run


@pytest.mark.slow
def test_a_script_with_flags_writes_nothing(run, tmp_path):
    script = """
    import tfmulti
    from absl import app, flags
    def main(_):
        print("noise")
        with tfmulti.scope():
            model = build()
        slow = lambda a, b: (tf.ensure_shape(
            tf.numpy_function(lambda a: time.sleep(0.1) or a, [a], tf.float32), a.shape), b)
        data = tf.data.Dataset.from_tensor_slices((x, x)).repeat(99).batch(flags.FLAGS.rows)
        model.save("first.keras")
        scratch = tempfile.TemporaryDirectory(dir=".")
        saver = keras.callbacks.ModelCheckpoint("step.keras", save_freq=1)
        try:
            model.fit(data.map(slow).cache("cache"), epochs=10**6, callbacks=[saver])
        finally:
            open("last", "w").close()
    flags.DEFINE_integer("rows", 1, "")
    tfmulti.define_flags()
    app.run(main)
    """
    own = ("--rows=7", "--devices=cpu", "--virtual_devices=3")
    result = run(script, "--json", "--batch_sizes=7", "--plot=../plot.png", "SCRIPT", *own)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    speeds = {(r["devices"], r["input"]): r["examples_per_second"] for r in report["results"]}
    assert set(speeds) == {(n, source) for n in (1, 2, 3) for source in ("real", "replayed")}
    assert (report["batch_size"], report["shared_processor"]) == (7, True)
    assert list((tmp_path / "work").iterdir()) == []
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.core
@pytest.mark.slow
def test_a_script_with_no_scope(run):
    result = run(
        "build().fit(x, x, 24, validation_split=0.1)",
        "--devices=cpu",
        "SCRIPT",
    )
    assert result.returncode == 0, result.stderr
    rows = [line.split()[:3] for line in result.stdout.splitlines()[2:10]]
    assert rows == [[b, n, i] for b in ("24", "48") for n in "12" for i in ("real", "replayed")]
    assert "logical CPU devices sharing one processor" in result.stdout
    assert "batch 96 on 1 device: the data has fewer examples" in result.stdout
    assert "Use 1 device at batch 24: logical devices share one processor" in result.stdout


@pytest.mark.thorough
def test_a_scopes_arguments_give_way_and_a_failure_is_shown(run):
    script = """
    import tfmulti
    with tfmulti.scope(devices="cpu", virtual_devices=1) as strategy:
        model = build()
    assert strategy.num_replicas_in_sync == 1, f"has {strategy.num_replicas_in_sync}"
    model.fit(x, x)
    """
    result = run(script, "--batch_sizes=8", "SCRIPT")
    assert result.returncode == 1
    assert "on 2 devices: the script exited with code 1: AssertionError: has 2" in result.stdout


@pytest.mark.thorough
def test_each_count_of_logical_devices_has_all_the_cores(run, tmp_path):
    script = f"""
    import tensorflow as tf
    with open({str(tmp_path / "threads")!r}, "a") as file:
        print(tf.config.threading.get_intra_op_parallelism_threads(), file=file)
    build().fit(x, x)
    """
    result = run(script, "--devices=cpu", "--virtual_devices=2", "--batch_sizes=8", "SCRIPT")
    assert result.returncode == 0, result.stderr
    threads = [int(line) for line in (tmp_path / "threads").read_text().split()]
    assert threads == [max(1, limits.cores()[0] // count) for count in (1, 2)]


@pytest.mark.thorough
def test_a_loop_of_steps_with_no_scope(run, tmp_path):
    script = """
    import tfmulti
    model = build()
    @tfmulti.step
    def train(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x) ** 2)
        model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)
    while True:
        train(x[:12])
        model.save("model.keras")
    """
    result = run(script, "--devices=cpu", "--batch_sizes=24", "SCRIPT")
    assert result.returncode == 0, result.stderr
    rows = [line.split()[:3] for line in result.stdout.splitlines()[2:6]]
    assert rows == [["12", n, source] for n in "12" for source in ("real", "replayed")]
    assert "batch 24 on 1 device: a hand-written loop sets its own" in result.stdout
    assert list((tmp_path / "work").iterdir()) == []


@pytest.mark.parametrize("calls", [3, 9, 99])
def test_a_loop_is_timed_on_its_own_input_and_replayed(calls, clock, monkeypatch):
    told = {}
    monkeypatch.setattr(loop_timing, "tell", told.update)
    monkeypatch.setattr(windows, "tell", told.update)
    watch = loop_timing.LoopTimer(windows.Windows(4, 2), (), sys.exit)
    weight = tf.Variable(1.0)

    @tfmulti.step
    def training():
        with tf.GradientTape() as tape:
            loss = 2 * weight
        return tape.gradient(loss, weight)

    other = tfmulti.step(lambda: 2 * weight)
    with contextlib.suppress(SystemExit):
        watch.run(other, np.zeros(50), lambda: (other(), clock.sleep(9)))  # an evaluation
        for _ in range(calls):
            clock.sleep(0.3)
            watch.run(training, np.zeros(8), lambda: (training(), clock.sleep(0.1)))
    if calls == 3:
        with pytest.raises(tfmulti.Error, match="after 3 steps"):
            watch.measure()
        return
    watch.measure()
    assert told["point"]["real"] == pytest.approx([20, 20])
    assert told["point"]["replayed"] == pytest.approx([80, 80])
    assert told["batch_size"] == 8


def test_a_script_that_never_fits(run):
    result = run("print('all done')", "SCRIPT")
    assert result.returncode == 1
    assert "without calling model.fit" in result.stderr
    assert "all done" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ((), "No script"),
        (("absent.py",), "no script 'absent.py'"),
        (("--plot=a.pdf", __file__), ".png or .svg"),
        (("--plot=absent/a.svg", __file__), "Cannot write"),
        (("--batch_sizes=8,x", __file__), "whole number"),
        (("--virtual_devices=0", __file__), "Cannot use --virtual_devices"),
    ],
)
def test_mistakes_are_refused_at_once(arguments, said):
    result = command("bench", *arguments)
    assert result.returncode
    assert said in result.stderr


def test_a_script_on_one_gpu_is_tried_on_the_free_ones(driver_here):
    driver_here.set(Gpu(), Gpu(load=99), Gpu(load=99), Gpu())
    own, uuids = driver_here.uuids[1], driver_here.uuids
    pool = {"count": 1, "gpus": 1, "uuids": [own], "shared": False}
    assert runs._pool(pool, is_final=False) == (3, [own, uuids[0], uuids[3]], False)
    assert runs._pool(pool, is_final=True) == (1, [own], False)


def padded():
    rows = tf.data.Dataset.range(1, 9).map(lambda n: (tf.ones((n, 8)), [1.0]))
    return rows.padded_batch(3)


class Loader(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return arrays(3 if index < 2 else 1)


@pytest.mark.parametrize(
    "make",
    [
        padded,
        Loader,
        lambda: (arrays(3) for _ in range(999)),
        lambda: tf.data.Dataset.from_tensor_slices(({"a": tf.ragged.range(range(8))},)).batch(3),
        lambda: tfmulti.map_on_device(repeated(3, 2), lambda x, y: (x * np.float32(2), y)),
    ],
)
def test_any_input_gives_endless_full_batches(make):
    with scope(2):
        model = net(8)
    unused = dict.fromkeys(("y", "sample_weight", "batch_size", "validation_split", "shuffle"))
    source = fit_timing._Input(model, {**unused, "x": make()})
    assert source.batch_size == 3
    for size in (3, 7):
        rows = [tf.nest.flatten(batch)[0].shape[0] for batch in source.real(size).take(6)]
        assert rows == [size] * 6


def scaling(*speeds, spread=0.01, replayed=1, others=0, **options):
    """`speeds` are for 1, 2, ... devices at batch 32, and batch 64 doubles them."""
    points = []
    for factor in (1, 2):
        for devices, speed in enumerate(speeds, 1):
            samples = [factor * speed * (1 + sign * spread) for sign in (-1, 0, 1)]
            faster = [replayed * sample for sample in samples]
            points.append(Point(devices, 32 * factor, samples, faster, others=others))
    return Scaling("<a>$b$.py", 32, tuple(points), **options)


@pytest.mark.parametrize(
    ("result", "devices", "said"),
    [
        (scaling(100, 190, 280), 3, "2.80 times as fast"),
        (scaling(100, 150, 155, 120), 2, "Batch 64 on 2 devices is 2.0 times"),
        (scaling(100, 80), 1, "not clearly faster"),
        (scaling(100, 130, spread=0.3), 1, "not clearly faster"),
        (scaling(100, 101, replayed=5), 1, "input is the bottleneck"),
        (scaling(100, 190, others=0.6), 2, "up to 60% of the CPU"),
        (scaling(100, 190, shared=True), 1, "cannot show what more GPUs would give"),
        (scaling(100, 190, scoped=False), 2, "tfmulti.scope()"),
    ],
)
def test_the_recommendation(result, devices, said):
    recommendation = result.record()["recommendation"]
    assert recommendation["devices"] == devices
    assert said in recommendation["text"]


def test_input_that_kept_up_on_another_count_is_not_blamed():
    points = Point(1, 32, [490, 500], [340, 350]), Point(2, 32, [330, 340], [500, 510])
    assert Scaling("train.py", 32, points).starved is None


def test_the_figures_and_that_names_stay_text(tmp_path):
    result = scaling(100, 150, spread=0.1)
    row = " ".join(str(result).splitlines()[4].split())
    assert row == "32 2 real 150 +/- 15 1.50 +/- 0.21 75% +/- 11%"
    assert "&lt;a&gt;$b$.py" in result._repr_html_()
    plot.draw(result, tmp_path / "plot.svg")
    assert "ideal" in (tmp_path / "plot.svg").read_text()
