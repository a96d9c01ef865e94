import subprocess
import sys

import psutil

from tests.standin import eventually
from tfmulti.jobs.trees import Trees

# Each prints its pid: one leaves the session and loses its parent, one clears its environment,
# and one ignores SIGTERM.
ESCAPERS = """
(setsid sh -c 'echo $$; exec sleep 600' &)
(env -i /bin/sh -c 'echo $$; exec sleep 600' &)
sh -c 'trap "" TERM; echo $$; exec sleep 600' &
wait
"""


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def pids(process, count):
    return [int(process.stdout.readline()) for _ in range(count)]


def test_ending_a_tree_takes_all_of_it_and_nothing_else():
    with Trees(grace=0.2) as trees:
        other = trees.start(["sleep", "600"])
        with trees.start(["sh", "-c", ESCAPERS], stdout=subprocess.PIPE) as process:
            members = pids(process, 3)
            trees.end([process])
        assert all(map(gone, members))
        assert other.poll() is None
    assert other.poll() is not None


def test_a_tree_gets_time_to_clean_up(tmp_path):
    # Children get the signal too, so the shell neither ends with one nor saves through one.
    on_signal = f"sleep 0.2; : > {tmp_path}/saved; exit"
    script = f"trap '{on_signal}' TERM; echo $$; while :; do sleep 0.1; done"
    with Trees(grace=60) as trees:
        process = trees.start(["sh", "-c", script], stdout=subprocess.PIPE)
        pids(process, 1)
    process.stdout.close()
    assert (tmp_path / "saved").exists()


def test_nothing_outlives_a_parent_that_is_killed():
    script = (
        "import sys; from tfmulti.jobs.trees import Trees\n"
        "with Trees(grace=0.2) as trees:\n"
        "    process = trees.start(['sh', '-c', sys.argv[1]])\n"
        "    print(process.pid, flush=True); process.wait()"
    )
    with subprocess.Popen([sys.executable, "-c", script, ESCAPERS], stdout=subprocess.PIPE) as top:
        members = pids(top, 4)
        top.kill()
    eventually(lambda: all(map(gone, members)))


def test_a_watchdog_that_cannot_start_is_only_a_warning(monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "removed"))
    with Trees() as trees:
        process = trees.start(["sleep", "600"])
    assert process.poll() is not None
    assert "No watchdog" in caplog.text
