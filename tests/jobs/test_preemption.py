"""What `tfmulti launch` does with a scheduler's signals. The workers do not load TensorFlow."""

import os
import signal

import pytest

from tests.jobs.test_process_trees import gone

# On a signal to any worker, all stop. The chief's backup takes until the test allows it to end.
WORKER = """
import json, os, pathlib, signal, subprocess, sys, time
index = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
asked = pathlib.Path("asked")
def note(number, _):
    pathlib.Path(f"got-{index}").write_text(str(number))
    os.replace(f"got-{index}", asked)
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, note)
loader = subprocess.Popen(["sleep", "600"])
print(os.getpid())
while not asked.exists():
    time.sleep(0.01)
code = 128 + int(asked.read_text())
if index == 0:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print("saving")
    while not os.path.exists("allowed"):
        time.sleep(0.01)
    pathlib.Path("backup").write_text(f"loader {loader.poll()}")
sys.exit(code)
"""


@pytest.fixture
def start(tmp_path, driver, spawn):
    def start(*options):
        (tmp_path / "train.py").write_text(WORKER)
        heed = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
        arguments = ("launch", "--workers=2", "--max_restarts=2", *options, "train.py")
        launcher = spawn(*arguments, cwd=tmp_path, **heed)
        lines = sorted(launcher.stdout.readline() for _ in range(2))
        return launcher, [int(line.split()[2]) for line in lines]

    return start


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("target", ["launcher", "worker"])
def test_the_launcher_waits_for_the_backup_and_does_not_restart(start, tmp_path, number, target):
    launcher, workers = start()
    os.kill(launcher.pid if target == "launcher" else workers[1], number)
    assert launcher.stdout.readline() == "[worker 0] saving\n"
    (tmp_path / "allowed").touch()
    assert launcher.wait(60) == 128 + number
    assert (tmp_path / "backup").read_text() == "loader None"
    assert launcher.stdout.read() == ""
    assert number.name in launcher.stderr.read()


def test_ctrl_c_ends_the_wait(start, tmp_path):
    launcher, workers = start()
    launcher.terminate()
    assert "The workers have 120 s to stop" in launcher.stderr.readline()
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(60) == 128 + signal.SIGTERM
    assert all(map(gone, workers))
