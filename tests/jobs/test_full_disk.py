"""The queue when its output, its jobs' logs or its journal cannot be written."""

import json
import resource
import subprocess
import sys

import pytest

from tests.cli.test_queue import states, write  # noqa: F401
from tests.null_driver import TFMULTI, Gpu, command, eventually
from tfmulti.jobs import job_list
from tfmulti.jobs.journal import Journal

pytestmark = pytest.mark.usefixtures("write")

# As commit a696816 wrote them for `true`, `false` and `echo '{"key": "'`.
RELEASED = (
    b'{"key": "cf53e08a22414045", "line": 1, "command": "true", "status": 0, '
    b'"seconds": 0.053, "log": "0001-cf53e0.log"}\n'
    b'{"key": "f7de58fca2b76f35", "line": 2, "command": "false", "status": 1, '
    b'"seconds": 0.018, "log": "0002-f7de58.log"}\n'
    b'{"key": "a08544ecbfb1aafc", "line": 3, "command": "echo \'{\\"key\\": \\"\'", "status": 0, '
    b'"seconds": 0.018, "log": "0003-a08544.log"}\n'
)
JOBS = job_list.parse("""true\nfalse\necho '{"key": "'""", "jobs")


def queue(tmp_path, lines):
    (tmp_path / "jobs.txt").write_text("\n".join(lines))
    return ["queue", "jobs.txt", "--num_gpus=0"]


def succeeded(folder, content):
    (folder / "journal.jsonl").write_bytes(content)
    with Journal(folder, resume=True) as journal:
        return journal.succeeded


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_jobs_go_on_when_the_queues_output_is_full(tmp_path, monkeypatch, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    arguments = queue(tmp_path, [f"sleep 0.1; echo {i} >> ran" for i in range(3)])
    with open("/dev/full", "w") as full:
        assert command(*arguments, capture_output=False, stdout=full, stderr=full).returncode == 0
    assert (tmp_path / "ran").read_text().split() == ["0", "1", "2"]


def test_jobs_go_on_when_the_reader_has_left(tmp_path, spawn):
    process = spawn(*queue(tmp_path, ["until test -e go; do sleep 0.02; done", "touch ran"]))
    process.stderr.close()
    (tmp_path / "go").touch()
    assert "2 succeeded" in process.stdout.read()
    assert (process.wait(60), (tmp_path / "ran").exists()) == (0, True)


def test_output_for_a_closed_stream_goes_into_no_other_file(tmp_path):
    closing = ["sh", "-c", '"$@" 2>&-', "sh", *TFMULTI]
    subprocess.run([*closing, *queue(tmp_path, ["echo own", "true"])], check=True, timeout=120)
    lines = (tmp_path / "jobs.txt.logs/journal.jsonl").read_text().splitlines()
    assert [json.loads(line)["line"] for line in lines] == [1, 2]
    assert [log.read_text() for log in sorted(tmp_path.glob("*.logs/*.log"))] == ["own\n", ""]


def test_a_short_write_is_completed_once_there_is_room(tmp_path, spawn, driver):
    """A limit on file sizes cuts the journal's second entry, and the third job's log."""
    driver.set(Gpu())
    wait = "until test -e room; do sleep 0.02; done"
    arguments = queue(tmp_path, ["true", "true", f"set -e; seq 1000; {wait}; echo end", "true"])
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (150, unlimited[1]))}
    process = spawn(*arguments, **limit)
    assert any("Line 2 is not in the journal yet" in line for line in process.stderr)
    [log] = eventually(lambda: [p for p in tmp_path.glob("*.logs/0003*") if p.stat().st_size])
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, unlimited)
    (tmp_path / "room").touch()
    assert process.wait(60) == 0
    lines = (tmp_path / "jobs.txt.logs/journal.jsonl").read_text().splitlines()
    assert [json.loads(line)["line"] for line in lines] == [1, 2, 3, 4]
    assert log.read_text().endswith("end\n")
    assert states(command(*arguments, "--resume")) == ["skipped"] * 4


def test_on_a_disk_that_stays_full_every_job_runs_and_is_recorded(tmp_path):
    """The disk is a tmpfs in a mount namespace of the test's own."""
    (tmp_path / "disk").mkdir()
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=64k,nr_inodes=12 none disk"
    if refusal := subprocess.run([*unshare, mount], capture_output=True, text=True).stderr:
        pytest.skip(f"cannot make a small disk: {refusal}")
    printing = f"{sys.executable} -ISc 'print(9999 * \"x\")' && echo >> ran # {'.' * 500}"
    arguments = queue(tmp_path, ["cat /dev/zero > disk/ballast; true", *[printing] * 20])
    script = f'{mount} && "$@" > disk/out 2>&1 && "$@" --resume'
    program = [*unshare, script, "sh", *TFMULTI, *arguments, "--logs=disk/logs"]
    resumed = subprocess.run(program, capture_output=True, text=True, timeout=120)
    assert states(resumed) == ["skipped"] * 21, resumed.stderr
    assert (tmp_path / "ran").read_text() == "\n" * 20


def test_a_released_journal_is_read(tmp_path):
    logs = {job.key: f"000{job.line}-{job.key[:6]}.log" for job in (JOBS[0], JOBS[2])}
    assert succeeded(tmp_path, RELEASED) == logs


def test_a_torn_entry_costs_no_other_and_counts_once_it_has_its_status(tmp_path):
    first, failed, last = RELEASED.splitlines(keepends=True)
    whole = succeeded(tmp_path, RELEASED)
    known_from = last.index(b'"status": 0') + len(b'"status": 0')
    for cut in range(len(last)):
        keys = {JOBS[0].key} | ({JOBS[2].key} if cut >= known_from else set())
        assert succeeded(tmp_path, failed[:cut] + last[:cut] + first) == {k: whole[k] for k in keys}
