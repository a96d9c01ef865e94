"""`tf.train.Checkpoint`, `preempted` and `broadcast`, with real workers under `tfmulti launch`."""

import contextlib
import functools
import signal
import sqlite3
import subprocess
import threading
from pathlib import Path

import pytest

from tests.checkpoint import loops
from tests.checkpoint.loops import Loop
from tests.multiworker.kit import chosen, environment, results
from tests.null_driver import TFMULTI
from tests.training.kit import assert_same, on, plain

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("loop_workers")]  # they share their jobs

QUICK = ["resuming-ours-over-weights-chief-unshared", "resuming-stream-next-none-all-shared"]
REST = [
    "resuming-ours-next-optimizer-all-unshared",
    "resuming-ours-over_endless-none-chief-shared",
    "resuming-stock-over-optimizer-all-shared",
    "resuming-stock-over_endless-none-all-unshared",
    "resuming-cached-next-weights-all-shared",
]
MOVED = [("ours", "over"), ("stock", "over"), ("stream", "next")]
COMMON = ["many_saves", "alone", "failing", "broadcasting", "signalled"]
RARE = ["interval", "in_the_block", "own_data", "replicas_metric"]
NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}


def launch(folder, workers, names):
    """Run the scenarios, and then send a signal to the launcher during a last loop."""
    program = ["-m", "tests.checkpoint.loops", *names, "endless"]
    command = [*TFMULTI, "launch", f"--workers={workers}", "--devices=cpu", "--", *program]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    output = ""
    with subprocess.Popen(command, env=environment(**NO_TELEMETRY), cwd=folder, **pipes) as process:
        (limit := threading.Timer(600, process.kill)).start()
        for line in process.stdout:
            output += line
            if line == "[worker 0] is training\n":
                process.send_signal(signal.SIGUSR1)
        limit.cancel()
    read = functools.partial(results, folder, workers, output)
    read.code, read.output, read.folder = process.returncode, output, folder
    return read


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("two"), 2, ["tools", *QUICK, *COMMON])


@pytest.fixture(scope="module")
def rare(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("rare"), 2, RARE)


@pytest.fixture(scope="module")
def three(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    for data, how in MOVED:
        loop = Loop(on(2), folder / f"one-{data}-{how}", data, how)
        loop.run(7)
        loop.manager.save()
    moved = [f"from_one_process-{data}-{how}" for data, how in MOVED]
    return launch(folder, 3, [*chosen(request, REST), *moved, "many_saves", "signalled"])


def files(*numbers):
    endings = ("data-00000-of-00001", "index")
    return ["checkpoint", *(f"ckpt-{n}.{ending}" for n in numbers for ending in endings)]


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.thorough) for name in REST)]
)
def test_workers_resume_as_one_process_that_never_stopped(request, name):
    want_rows, want = loops.uninterrupted(name.split("-")[1])
    ran = request.getfixturevalue("two" if name in QUICK else "three")(name)
    for worker, ((rows, state), listing) in enumerate(ran):
        assert rows == want_rows
        assert_same(state, want, 1e-4)
        assert listing == (None if worker and name.endswith("unshared") else files(1))


@pytest.mark.thorough
@pytest.mark.parametrize(("data", "how"), MOVED)
def test_workers_resume_what_one_process_saved(three, data, how):
    want_rows, want = loops.uninterrupted(data)
    for rows, state in three(f"from_one_process-{data}-{how}"):
        assert rows == want_rows[7:]
        assert_same(state, want, 1e-4)


@pytest.mark.parametrize("job", ["two", pytest.param("three", marks=pytest.mark.thorough)])
def test_all_get_the_chiefs_paths_and_can_read_them_at_once(request, job):
    want = [*(f"many/ckpt-{n}" for n in [*range(1, 13), 14]), "bare/a-15", "bare/b", "bare/a-15"]
    for paths, listing in request.getfixturevalue(job)("many_saves"):
        assert (paths, listing) == ([*want, "many/ckpt-13", "many/ckpt-14"], files(13, 14))


@pytest.mark.thorough
def test_the_interval_counts_alike(rare):
    want = ["interval/ckpt-1", None, None, "interval/ckpt-2", None, "interval/ckpt-3", None]
    assert rare("interval") == [want, want]


@pytest.mark.thorough
def test_the_chiefs_folder_counts_also_inside_the_block(rare):
    for path, saved, restored in rare("in_the_block"):
        assert path == "block-0/ckpt-2"
        assert_same(restored, saved, 0)


def test_only_what_the_chief_saves_or_restores_counts(two):
    for path, second_step, repeated in two("alone"):
        assert path is None
        assert_same(repeated, second_step, 1e-6)
    assert two.output.count("where the chief did not, so it wrote nothing") == 1


def test_all_raise_the_chiefs_error(two):
    chiefs, others = two("failing")
    assert chiefs == others and len(chiefs) == 2


@pytest.mark.thorough
def test_workers_with_their_own_data_keep_their_own_iterators(rare):
    for rows, want, listing in rare("own_data"):
        assert rows == want
        own = [name.partition(".worker-1-of-2-")[0] for name in listing if "worker" in name]
        assert own == ["ckpt-2", "ckpt-2", "ckpt-3", "ckpt-3"]


@pytest.mark.thorough
def test_a_metric_of_strategy_run_is_summed_over_the_workers(rare):
    assert rare("replicas_metric") == [3, 3]


def test_workers_follow_one_optuna_study_and_make_one_mlflow_run(two):
    def rows(file, query):
        with contextlib.closing(sqlite3.connect(two.folder / file)) as store:
            return store.execute(query).fetchall()

    (run_id, units, loss), others = two("tools")
    assert others == (run_id, units, loss)
    assert rows("optuna.db", "select state from trials") == [("COMPLETE",)] * 2
    best = "select param_value from trial_params join trial_values using (trial_id) order by value"
    assert rows("optuna.db", best)[0] == (units,)
    assert rows("mlflow.db", "select run_uuid, status from runs") == [(run_id, "FINISHED")]
    assert rows("mlflow.db", "select key, value from metrics") == [("loss", loss)]


def test_broadcast_gives_the_chiefs_value_or_all_raise(two):
    for pair, total, refused in two("broadcasting"):
        assert (pair, total) == ((0, Path("a")), 0)
        assert refused.startswith("The chief's function cannot be pickled")


@pytest.mark.parametrize("job", ["two", pytest.param("three", marks=pytest.mark.thorough)])
def test_a_signal_to_one_worker_stops_all_after_that_step_or_the_next(request, job):
    assert set(request.getfixturevalue(job)("signalled")) in ({5}, {6})


def test_a_signal_to_the_launcher_leaves_a_checkpoint_that_one_process_resumes(two):
    assert two.code == 128 + signal.SIGUSR1, two.output[-6000:]
    loop = Loop(on(3), two.folder / "endless", how="over", seed=1)
    loop.manager.restore_or_initialize()
    done, whole = int(loop.steps), Loop(plain, "unused")
    assert done >= 4 and loop.run(done + 4) == whole.run(done + 4)[done:]
    assert_same(loop.state(), whole.state(), 1e-3)
