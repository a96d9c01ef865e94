"""`tfmulti launch`, with workers that do not load TensorFlow."""

import json
import signal

import pytest

from tests.jobs.test_process_trees import gone
from tests.null_driver import command, eventually
from tfmulti.jobs import launch

HEAD = """
import json, os, pathlib, signal, subprocess, sys, time
config = json.loads(os.environ["TF_CONFIG"])
index = config["task"]["index"]
"""
# Ignores every polite request, and has a child in another session.
STUBBORN = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
print(os.getpid(), child.pid)
time.sleep(600)
"""


@pytest.fixture
def script(tmp_path, driver):
    def write(text):
        (tmp_path / "my script.py").write_text(HEAD + text)
        return str(tmp_path / "my script.py")

    return write


def said(output):
    return [json.loads(line.partition("] ")[2]) for line in sorted(output.splitlines())]


@pytest.mark.core
def test_workers_get_their_gpus_their_place_and_the_arguments(script, driver):
    arguments = ["two words", 'it\'s "so"', "$HOME", "", "--workers", "--", "*"]
    path = script('print(json.dumps([config, os.environ["CUDA_VISIBLE_DEVICES"], sys.argv[1:]]))')
    result = command("launch", "--workers", "2", path, *arguments)
    assert result.returncode == 0
    configs, gpus, given = zip(*said(result.stdout), strict=True)
    assert given == (arguments, arguments)
    assert gpus == (",".join(driver.uuids[:2]), ",".join(driver.uuids[2:]))
    assert [config["task"]["index"] for config in configs] == [0, 1]
    assert configs[0]["cluster"] == configs[1]["cluster"]
    assert len(set(configs[0]["cluster"]["worker"])) == 2


def test_each_job_gets_a_secret_of_its_own(script, monkeypatch):
    monkeypatch.setenv("TFMULTI_ALLOWED_HOSTS", "all")
    path = script("""
shown = open(f"/proc/{os.getppid()}/cmdline").read() + open("/proc/self/cmdline").read()
assert os.environ["TFMULTI_SECRET"] not in shown and "TFMULTI_ALLOWED_HOSTS" not in os.environ
print(json.dumps(os.environ["TFMULTI_SECRET"]))
""")
    first, second = (said(command("launch", "--workers=2", path).stdout) for _ in range(2))
    assert first[0] == first[1] != second[0] == second[1]
    assert len(first[0]) == 64


def test_all_hosts_are_allowed_only_where_ports_cannot_be_guarded(monkeypatch):
    monkeypatch.setattr(launch.ports, "can_guard", lambda: False)
    assert list(launch._access()) == ["TFMULTI_SECRET"]
    monkeypatch.setenv("TFMULTI_ALLOWED_HOSTS", "all")
    assert launch._access() == {"TFMULTI_ALLOWED_HOSTS": "all"}


def test_lines_are_prefixed_and_a_progress_bar_keeps_its_last_state(script):
    path = script(r"""sys.stdout.write("\r1/2\b\b\r2/2\nend"); print("bad", file=sys.stderr)""")
    result = command("launch", "--workers=1", path)
    assert result.stdout == "[worker 0] 2/2\n[worker 0] end\n"
    assert result.stderr == "[worker 0] bad\n"


@pytest.mark.parametrize(("end", "code"), [("sys.exit(7)", 7), ("os.kill(os.getpid(), 9)", 137)])
def test_the_exit_code_is_the_first_failures(script, end, code):
    result = command("launch", "--workers=2", script(f"{end} if index else time.sleep(600)"))
    assert result.returncode == code
    assert "Worker 1" in result.stderr


@pytest.mark.parametrize(("restarts", "code"), [(1, 3), (2, 0)])
def test_restarts(script, tmp_path, restarts, code):
    path = script("""
if index:
    with open(sys.argv[1], "a") as attempts:
        attempts.write("x")
        sys.exit(3 if attempts.tell() < 3 else 0)
""")
    result = command(
        "launch", "--workers=2", f"--max_restarts={restarts}", path, str(tmp_path / "n")
    )
    assert (result.returncode, (tmp_path / "n").read_text()) == (code, "x" * (restarts + 1))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_launcher(script, spawn, number):
    heed = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    process = spawn("launch", "--workers=2", "--max_restarts=3", script(STUBBORN), **heed)
    pids = [int(pid) for _ in range(2) for pid in process.stdout.readline().split()[2:]]
    process.send_signal(number)
    assert process.wait(60) == -number
    eventually(lambda: all(map(gone, pids)))
    assert (len(pids), process.stdout.read()) == (4, "")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--workers=5"], "5 workers cannot share 4 GPUs"),
        (["--workers=2", "--devices=0-2"], "2 workers cannot share 3 GPUs"),
        (["--workers=0"], "--workers is 0"),
        (["--workers=2", "--max_restarts=-1"], "--max_restarts is -1"),
        (["--workers=2", "--allowed_hosts=all"], "--allowed_hosts cannot be used with --workers"),
        (["--workers=2", "python"], "There is no file 'python'"),
    ],
)
def test_refusals(script, flags, words):
    result = command("launch", *flags, script("print('started')"))
    assert (result.returncode, result.stdout) == (1, "")
    assert words in result.stderr


def test_a_gpu_that_does_not_divide_is_left_out(script, driver):
    path = script('print(json.dumps(os.environ["CUDA_VISIBLE_DEVICES"]))')
    result = command("launch", "--workers=3", path)
    assert said(result.stdout) == list(driver.uuids[:3])
    assert "leaves out 3" in result.stderr
