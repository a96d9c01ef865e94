"""Pre-emption and copies of files, with two real workers under `tfmulti launch`."""

import functools
import re
import signal
import subprocess
import threading

import pytest

from tests.checkpoint import kit
from tests.checkpoint.scenarios import COUNT, SOURCES
from tests.multiworker.kit import chosen, environment, results
from tests.null_driver import TFMULTI
from tests.training.kit import assert_same, built, on, plain

pytestmark = pytest.mark.xdist_group("workers")  # the tests share their jobs

QUICK = ["resumed-ours", "copies-ours-other", "copies-ours-same", "copies-computed-other"]
RESUMED = [
    *(f"resumed-{data}" for data in [*kit.DATA, "shard"]),
    *(f"resumed-arrays-{how}" for how in ("validation", "optimizer", "weights")),
]
COPIES = [f"copies-{source}-{content}" for source in SOURCES for content in ("other", "same")]


def launch(folder, names, number):
    """Run the scenarios, and then send a signal to the launcher during a last `fit`."""
    program = ["-m", "tests.checkpoint.scenarios", str(folder), *names, "endless"]
    command = [*TFMULTI, "launch", "--workers=2", "--devices=cpu", "--", *program]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    output = ""
    with subprocess.Popen(command, env=environment(), **pipes) as process:
        (limit := threading.Timer(900, process.kill)).start()
        for line in process.stdout:
            output += line
            if line == "[worker 0] is training\n":
                process.send_signal(number)
        limit.cancel()
    read = functools.partial(results, folder, 2, output)
    read.code, read.output, read.folder, read.number = process.returncode, output, folder, number
    return read


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("quick"), [*QUICK, "subsets"], signal.SIGUSR1)


@pytest.fixture(scope="module")
def rest(request, tmp_path_factory):
    names = chosen(request, [name for name in RESUMED + COPIES if name not in QUICK])
    return launch(tmp_path_factory.mktemp("rest"), names, signal.SIGTERM)


def each(names):
    marked = [pytest.param(n, marks=() if n in QUICK else pytest.mark.thorough) for n in names]
    return pytest.mark.parametrize("name", marked)


@pytest.fixture
def ran(request, name):
    return request.getfixturevalue("quick" if name in QUICK else "rest")(name)


@each(RESUMED)
def test_a_signal_to_one_worker_stops_both_and_they_resume_at_that_step(ran, name):
    for worker, (((code, steps, has_backup), got, want), said) in enumerate(ran):
        assert (code, has_backup) == (143, worker == 0)
        assert steps == (8 if name.endswith("validation") else 7)
        assert_same(got, want, 1e-6)
        assert "may repeat" not in said and "repeats some" not in said
    assert ("Replaying" in ran[0][1]) == (name.split("-")[1] not in kit.SOUGHT)


@pytest.mark.parametrize("job", ["quick", pytest.param("rest", marks=pytest.mark.thorough)])
def test_a_signal_to_the_launcher_leaves_a_backup_that_one_process_resumes(job, request):
    job = request.getfixturevalue(job)
    assert job.code == 128 + job.number, job.output[-6000:]
    last = job.output.rpartition("scenario endless")[2]
    (epoch,) = re.findall(rf"Stopped by {job.number.name} after .*epoch (\d+)", last)
    models = built(on(3), metrics=["accuracy"]), built(plain, metrics=["accuracy"])
    for model, folder in zip(models, ("0", "new"), strict=True):
        backup = kit.callbacks.BackupAndRestore(job.folder / folder / "backup")
        options = {"epochs": int(epoch) + 1, "verbose": 0, "shuffle": False}
        model.fit(kit.ours(seed=1), callbacks=[backup], **options)
    assert_same(*(kit.outcome(model, models[0].history.epoch[0]) for model in models))


@each(COPIES)
def test_files_of_one_name_and_size_are_told_apart_by_content(ran, name):
    (seen, said), (others, _) = ran
    assert seen == others
    if "computed" in name and name.endswith("other"):
        assert "whose names the pipeline computes" in seen
    elif name.endswith("other"):
        assert seen == [1] * 2 * COUNT and "files differ in content" in said
    else:
        assert seen == [1] * COUNT + [0] * COUNT and not said


def test_workers_hold_out_the_same_examples(quick):
    (chiefs, _), (others, _) = quick("subsets")
    assert chiefs == others and sorted(chiefs[0] + chiefs[1]) == [*range(COUNT)]
