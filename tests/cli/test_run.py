import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.jobs.test_process_trees import gone
from tests.null_driver import TFMULTI, Gpu, command, eventually

SHOW = ("--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES")
HOLD = ("--", "sh", "-c", "echo $$; exec sleep 600")

# Says which signals it got by the time that it is told to stop.
COUNT_SIGNALS = """
import os, select, signal, time
got = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: (got.append(number), os.write(1, b"got\\n")))
os.write(1, b"ready\\n")
# A signal that comes just before a blocking read would be handled only after it.
while not select.select([0], [], [], 0.05)[0]:
    pass
input()
time.sleep(0.2)
print("signals", *got)
raise SystemExit(5)
"""


@pytest.mark.core
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], [1]),
        (["--num_gpus", "2"], [1, 2]),
        (["--devices=3, 1"], [3, 1]),
        (["--num_gpus=0"], []),
    ],
)
def test_the_command_gets_its_gpus_by_uuid(driver, flags, expected):
    driver.set(Gpu(load=90), Gpu(), Gpu(), Gpu())
    result = command("run", *flags, *SHOW)
    assert result.stdout == ",".join(driver.uuids[i] for i in expected) + "\n"
    assert (result.returncode, result.stderr) == (0, "")


def test_numbers_in_the_mask_are_cudas(driver, monkeypatch):
    driver.set(Gpu("L4", capability=89, rank=1), Gpu("A100", capability=80))
    monkeypatch.setenv("LD_LIBRARY_PATH", driver.with_cuda)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert command("run", *SHOW).stdout.strip() == driver.uuids[1]


def test_arguments_input_and_exit_code_pass_through(driver):
    script = 'cat; printf "<%s>" "$@"; exit 7'
    result = command("run", "sh", "-c", script, "sh", "--", "--wait", "a b", "$HOME", input="in")
    assert (result.returncode, result.stdout) == (7, "in<--><--wait><a b><$HOME>")
    assert command("run", "--", "sh", "-c", "kill -9 $$").returncode == 137
    missing = command("run", "--", "no-such-program")
    assert missing.returncode == 127
    assert "no-such-program" in missing.stderr


def test_too_few_free_gpus_is_an_error_that_names_the_holder(driver, spawn):
    holder = spawn("run", "--num_gpus", 3, *HOLD)
    holder.stdout.readline()
    refused = command("run", "--num_gpus", 2, *SHOW)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert f"0  claimed by pid {holder.pid} (sh -c" in refused.stderr
    assert "Pass --num_gpus 1, or --wait" in refused.stderr
    named = command("run", "--devices", 0, *SHOW)
    assert named.stdout.strip() == driver.uuids[0]
    assert "WARNING: GPU 0 is claimed" in named.stderr


def test_a_killed_holders_gpu_goes_to_the_next_but_not_while_its_job_lives(driver, spawn):
    driver.set(Gpu())
    holder = spawn("run", "--", "sh", "-c", "sleep 600 & echo $!; wait")
    job = int(holder.stdout.readline())
    waiter = spawn("run", "--wait", *HOLD)
    assert "Waiting" in waiter.stderr.readline()
    assert f"pid {holder.pid}" in waiter.stderr.readline()
    holder.kill()
    assert waiter.stdout.readline()
    assert gone(job)


def test_what_a_command_leaves_in_the_background_keeps_no_claim(driver):
    driver.set(Gpu())
    left = int(command("run", "--", "sh", "-c", "sleep 60 >/dev/null 2>&1 & echo $!").stdout)
    assert command("run", "--", "true").returncode == 0
    assert not gone(left)
    os.kill(left, signal.SIGKILL)


def test_a_command_inherits_the_claim(driver, monkeypatch):
    monkeypatch.setenv("TFMULTI_DEVICES", "2")
    result = command("run", "--", *TFMULTI, "run", *SHOW)
    assert (result.stdout.strip(), result.stderr) == (driver.uuids[2], "")


def test_twenty_racing_for_four_gpus_never_share_one(driver, spawn, tmp_path):
    script = (
        'gpus=$(echo $CUDA_VISIBLE_DEVICES | tr , " "); '
        "mkdir $gpus || exit 9; echo $gpus; sleep 0.1; rmdir $gpus"
    )
    sizes = [1, 1, 2, 3] * 5
    racers = [
        spawn("run", "--wait", "--num_gpus", size, "--", "sh", "-c", script, cwd=tmp_path)
        for size in sizes
    ]
    outputs = [racer.communicate(timeout=300)[0] for racer in racers]
    assert [racer.returncode for racer in racers] == [0] * 20
    assert [len(output.split()) for output in outputs] == sizes


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_arrives_once(driver, spawn, send):
    process = spawn("run", "--", sys.executable, "-c", COUNT_SIGNALS, stdin=subprocess.PIPE)
    process.stdout.readline()
    for number in (signal.SIGTERM, signal.SIGUSR1):
        send(process.pid, number)
        process.stdout.readline()
    assert process.communicate("\n", timeout=60)[0] == "signals 15 10\n"
    assert process.returncode == 5


def test_on_a_terminal_the_command_reads_keys_and_gets_one_ctrl_c(driver):
    ours, theirs = pty.openpty()
    argv = ["setsid", "--ctty", *TFMULTI, "run", "--", sys.executable, "-c", COUNT_SIGNALS]
    with subprocess.Popen(
        argv,
        stdin=theirs,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        os.write(ours, b"\x03")
        process.stdout.readline()
        os.write(ours, b"\n")
        assert process.communicate(timeout=60)[0] == b"signals 2\n"
    os.close(ours)
    os.close(theirs)
    assert process.returncode == 5


def test_a_terminated_command_leaves_nothing_behind(driver, spawn):
    process = spawn("run", "--", "sh", "-c", "setsid sh -c 'echo $$; exec sleep 600' & wait")
    job = int(process.stdout.readline())
    process.terminate()
    assert process.wait(60) == 143
    eventually(lambda: gone(job))


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ([], "No command"),
        (["--num_gpus", "9", "--wait", "--", "true"], "Pass --num_gpus 4"),
        (["--devices", "0,", "2", "--", "true"], "needs quotes"),
        (["--wait", "python", "train.py"], "--wait -- python"),
    ],
)
def test_mistakes_get_a_message(driver, arguments, advice):
    result = command("run", *arguments)
    assert result.returncode == 1
    assert advice in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("arguments", [["run", "true"], ["queue", "-"], ["devices"], ["--help"]])
def test_no_command_imports_tensorflow(driver, monkeypatch, tmp_path, arguments):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    result = command(*arguments, input="true", cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "tfmulti.cli.main" in imported
    assert not imported & {"tensorflow", "keras", "numpy"}
