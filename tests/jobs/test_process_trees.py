import subprocess
import sys
import time

import psutil
import pytest

from tests.null_driver import eventually
from tfmulti.jobs.process_trees import Trees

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


@pytest.mark.parametrize("prelude", ["", "trap '' TERM"], ids=["SIGTERM", "SIGKILL"])
def test_no_shell_goes_on_to_its_next_command(prelude, monkeypatch, tmp_path):
    """As in `train; publish`, where the end of `train` must not start `publish`."""
    send, pids_upwards = psutil.Process.send_signal, psutil.pids

    def send_on_a_busy_machine(process, number):
        send(process, number)
        time.sleep(0.05)

    monkeypatch.setattr(psutil.Process, "send_signal", send_on_a_busy_machine)
    monkeypatch.setattr(psutil, "pids", lambda: pids_upwards()[::-1])  # as after pids wrap around
    (tmp_path / "nest").write_text(
        f"{prelude}\n"
        "if [ $1 = 0 ]; then echo $$; exec sleep 600; fi\n"
        "sh nest $(($1 - 1)); : > went_on_$1\n"
    )
    with Trees(grace=0.2) as trees:
        process = trees.start(["sh", "nest", "7"], stdout=subprocess.PIPE, cwd=tmp_path)
        pids(process, 1)
    process.stdout.close()
    assert [path.name for path in tmp_path.iterdir()] == ["nest"]


def test_nothing_outlives_a_parent_that_is_killed():
    script = (
        "import sys; from tfmulti.jobs.process_trees import Trees\n"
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
