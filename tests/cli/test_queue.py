import os
import re
import signal

import pytest

from tests.jobs.test_process_trees import gone
from tests.null_driver import TFMULTI, Gpu, command, eventually

# Fails if another job has one of its GPUs.
EXCLUSIVE = "c=${CUDA_VISIBLE_DEVICES//,/ }; mkdir $c || exit 9; echo $c; sleep 0.05; rmdir $c"


@pytest.fixture
def write(tmp_path, monkeypatch, driver):
    monkeypatch.chdir(tmp_path)
    return lambda *lines: (tmp_path / "jobs.txt").write_text("\n".join(lines))


def logs(folder):
    return [path.read_text() for path in sorted(folder.glob("*.logs/*.log"))]


def states(result):
    return re.findall(r"^ *\d+  (\w+(?: run)?)", result.stdout, re.MULTILINE)


@pytest.mark.core
def test_results_logs_and_exit_code(write, tmp_path):
    markup = "echo '[bold]a[/red] :smile: \x1b[2J'"
    write("# a sweep", markup, "", "echo b >&2; exit 3", "cat")
    result = command("queue", "jobs.txt")
    assert result.returncode == 1
    assert states(result) == ["succeeded", "failed", "succeeded"]
    assert logs(tmp_path) == ["[bold]a[/red] :smile: \x1b[2J\n", "b\n", ""]
    assert result.stdout.split()[:6] == ["Line", "Result", "Time", "GPUs", "Log", "Command"]
    assert "failed (exit 3)" in result.stdout
    assert "[3/3]" in result.stderr
    for stream in (result.stdout, result.stderr):
        assert markup.replace("\x1b", r"\x1b") in stream


def test_progress_on_a_terminal_shows_commands_as_text(write, spawn, tmp_path, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "FORCE_COLOR": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    os.mkfifo(tmp_path / "go")
    write("timeout 120 cat go # [/b]")  # it runs until the test has seen it
    queue = spawn("queue", "jobs.txt")
    shown = re.compile(r"GPU 0 .* line 1: timeout 120 cat go # \[/b\]")
    assert any(map(shown.search, queue.stderr))
    (tmp_path / "go").write_text("")
    queue.communicate(timeout=120)
    assert queue.returncode == 0


def test_a_command_keeps_its_bytes_in_any_locale(write, tmp_path, monkeypatch):
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "jobs.txt").write_bytes("echo café > out\r\n".encode("utf-8-sig"))
    assert command("queue", "jobs.txt").returncode == 0
    assert (tmp_path / "out").read_bytes() == "café\n".encode()


def test_jobs_run_side_by_side(write):
    write(*[f"touch {i}.up; until [ $(ls *.up | wc -l) = 4 ]; do sleep 0.02; done" for i in "abcd"])
    assert command("queue", "jobs.txt").returncode == 0


def test_two_queues_never_share_a_gpu(write, spawn, driver, tmp_path):
    driver.set(Gpu(), Gpu(), Gpu(load=90), Gpu())
    write(*[EXCLUSIVE] * 8)
    queues = [spawn("queue", "jobs.txt", "--num_gpus", n, "--logs", f"{n}.logs") for n in (1, 2)]
    assert [queue.wait(120) for queue in queues] == [0, 0]
    assert [len(log.split()) for log in logs(tmp_path)] == [1] * 8 + [2] * 8
    assert driver.uuids[2] not in "".join(logs(tmp_path))


def test_a_queue_keeps_to_the_gpus_it_is_given(write, driver, tmp_path):
    write(*[EXCLUSIVE] * 4)
    nested = command("run", "--devices", "1,3", "--", *TFMULTI, "queue", "jobs.txt")
    piped = command("queue", "-", "--devices", "1,3", input=f"{EXCLUSIVE}\n" * 4)
    assert states(nested) + states(piped) == ["succeeded"] * 8
    assert set("".join(logs(tmp_path)).split()) == {driver.uuids[1], driver.uuids[3]}


def test_a_queue_waits_for_a_strangers_gpu(write, spawn, driver):
    driver.set(Gpu(load=90))
    write("true")
    queue = spawn("queue", "jobs.txt")
    assert any("90% load" in line for line in queue.stderr)
    assert "Another queue is running" in command("queue", "jobs.txt").stderr
    driver.set(Gpu())
    assert queue.wait(60) == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_queue_leaves_no_orphans_and_resumes(write, spawn, driver, tmp_path, number):
    driver.set(Gpu())
    slow = "test -e pid || { trap 'exit 0' TERM; setsid sleep 600 & echo $! > p; mv p pid; wait; }"
    write("echo a >> ran", f"{slow}; echo b >> ran", "echo a >> ran")
    queue = spawn("queue", "jobs.txt")
    eventually((tmp_path / "pid").exists)
    os.killpg(queue.pid, number)
    assert queue.wait(60) == (-9 if number == signal.SIGKILL else 128 + number)
    orphan = int((tmp_path / "pid").read_text())
    assert eventually(lambda: gone(orphan)) if number == signal.SIGKILL else gone(orphan)
    assert states(command("queue", "jobs.txt", "--resume")) == ["skipped", "succeeded", "succeeded"]
    assert (tmp_path / "ran").read_text().split() == ["a", "b", "a"]


def test_resume_follows_edits_and_a_fresh_run_forgets(write, tmp_path):
    write("test -e ok", "true")
    (tmp_path / "ok").touch()
    command("queue", "jobs.txt")
    with (tmp_path / "jobs.txt.logs/journal.jsonl").open("a") as journal:
        journal.write('{"key": "cut sho')
    write("echo new", "true", "test -e ok")
    assert states(command("queue", "jobs.txt", "--resume")) == ["succeeded", "skipped", "skipped"]
    assert states(command("queue", "jobs.txt", "--resume")) == ["skipped"] * 3
    (tmp_path / "ok").unlink()
    command("queue", "jobs.txt")
    assert states(command("queue", "jobs.txt", "--resume")) == ["skipped", "skipped", "failed"]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["missing.txt"], "No such file"),
        (["jobs.txt", "--num_gpus", "5"], "Pass --num_gpus 4"),
        (["jobs.txt", "--num_gpus", "1", "--devices", "cpu"], "contradict"),
        (["jobs.txt", "--logs", "jobs.txt"], "Pass --logs"),
    ],
)
def test_mistakes_get_a_message_before_any_job_runs(write, tmp_path, arguments, advice):
    write("touch ran")
    result = command("queue", *arguments)
    assert result.returncode == 1
    assert advice in result.stderr
    assert os.listdir(tmp_path) == ["jobs.txt"]
