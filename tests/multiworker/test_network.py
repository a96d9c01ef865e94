"""Workers on hosts of their own, which are network namespaces, and who may connect to them."""

import contextlib
import re
import socket
import subprocess
import sys

import pytest

from tests.multiworker import kit
from tests.multiworker.scenarios import with_backup
from tests.null_driver import TFMULTI, eventually
from tests.training.cases import CASES
from tests.training.kit import assert_same, plain
from tfmulti.multiworker import firewall

PORT, OUTSIDER = 2222, 3

# A worker's port. Each line of input is an address that the name `pod` now has.
LISTENER = """
import socket, sys
from tfmulti.multiworker.firewall import Firewall
known = []
socket.getaddrinfo = lambda name, *_, **__: [(0, 0, 0, "", (each, 0)) for each in known]
server = socket.create_server(("::", 2222), family=socket.AF_INET6, dualstack_ipv6=True)
Firewall(sys.argv[1:]).enforce(server, lambda: False)
print("filtered", flush=True)
for line in sys.stdin:
    known.append(line.strip())
"""


@contextlib.contextmanager
def running(command, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=kit.environment(), **pipes, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def listening(network, *allowed):
    with running(network.on(0, sys.executable, "-c", LISTENER, *allowed)) as listener:
        assert listener.stdout.readline() == "filtered\n"
        yield listener


@pytest.mark.slow
def test_three_hosts_train_turn_a_fourth_away_lose_one_and_resume_on_two(network, forks, tmp_path):
    addresses = [f"{network.address(host)}:{PORT}" for host in range(3)]
    with forks.workers(tmp_path / "3", addresses, ["uneven@1", "cut_off"], network.names) as three:
        for worker in three:
            assert_same(worker.result("uneven@1"), CASES["uneven"](plain))
        eventually((tmp_path / "3/waiting").exists, 600)
        assert network.knock(1, 0, PORT) == "accepted"
        assert [network.knock(OUTSIDER, host, PORT) for host in range(3)] == ["ignored"] * 3
        assert network.knock(OUTSIDER, 0, PORT, 6) == "ignored"
        network.unplug(2)
        (tmp_path / "3/unplugged").touch()
        assert [worker.wait() for worker in three] == [1] * 3
        for worker in three[:2]:
            assert re.search(r"Error: (Lost|Waited \d+ s for) worker 2 \(10.77.0.3", worker.output)
        assert "Cannot limit" not in three[0].output
    with forks.workers(tmp_path / "2", addresses[:2], ["restarted"], network.names) as two:
        want = with_backup(plain, tmp_path / "alone")[1]
        for worker in two:
            epochs, weights = worker.result("restarted")
            assert epochs == [2, 3]
            assert_same(weights, want)


@pytest.mark.parametrize(
    ("allowed", "admitted"),
    [
        (["10.77.0.2", "fd77::3"], {(1, 4), (2, 6)}),
        (["10.77.0.3/31", "fd77::/126", "fd78::4"], {(1, 4), (2, 4), (1, 6), (2, 6)}),
    ],
)
def test_the_filter_admits_these_addresses(network, allowed, admitted):
    with listening(network, *allowed):
        knocks = [(host, version) for host in (1, 2, OUTSIDER) for version in (4, 6)]
        assert {(h, v) for h, v in knocks if network.knock(h, 0, PORT, v) == "accepted"} == admitted


def test_the_widest_networks_admit_every_host(network):
    with listening(network, "0.0.0.0/0", "::/0"):
        assert [network.knock(OUTSIDER, 0, PORT, v) for v in (4, 6)] == ["accepted"] * 2


def test_a_name_that_resolves_late_is_admitted_among_many_hosts(network):
    others = [f"10.78.0.{2 * i}" for i in range(100)]  # more than a short jump of BPF can skip
    with listening(network, "pod", *others) as listener:
        assert network.knock(1, 0, PORT) == "ignored"
        print(network.address(1), file=listener.stdin, flush=True)
        eventually(lambda: network.knock(1, 0, PORT) == "accepted")


def test_too_many_hosts_are_all_let_through_to_the_proof(caplog):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        wall = firewall.Firewall([f"10.78.{i // 100}.{i % 100 * 2}" for i in range(2000)])
        wall.enforce(server, lambda: True)
        socket.create_connection(server.getsockname(), 60).close()
    assert f"Cannot limit which hosts reach this worker's port {port}" in caplog.text


@pytest.mark.thorough
def test_launched_workers_admit_no_other_host(network, monkeypatch):
    monkeypatch.setenv("TFMULTI_ALLOWED_HOSTS", "all")
    script = "import os, time, tfmulti; tfmulti.scope().__enter__(); "
    script += "print(os.environ['TF_CONFIG']); time.sleep(600)"
    launch = [*TFMULTI, "launch", "--workers=2", "--devices=cpu", "--", "-m", "timeit", script]
    with running(network.on(0, *launch)) as launcher:
        ports = re.findall(r"127.0.0.1:(\d+)", launcher.stdout.readline())
        assert [network.knock(1, 0, port) for port in ports] == ["ignored"] * 2
