"""NCCL's start never ends where it has picked an interface that does not join the hosts."""

from tests.gpu_path.test_processes import script
from tests.null_driver import command


def test_a_stuck_start_ends_at_peer_timeout_and_names_the_variable(machine):
    (machine.folder / "nccl-stuck").touch()
    text = """
        model = built(lambda: tfmulti.scope(xla=False))
        with tfmulti.scope(xla=False, peer_timeout=15):
            model.fit(X, LABELS, **FIT)
    """
    done = command("launch", "--workers=2", script(machine.folder, text), timeout=600)
    assert done.returncode == 1
    assert "Waited 15 s in a step that all workers are in" in done.stderr, done.stderr[-4000:]
    assert "NCCL_SOCKET_IFNAME=eth0" in done.stderr
