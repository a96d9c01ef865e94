"""Who can talk to a worker. All clients go to ports of processes that the test has started."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.jobs.test_process_trees import gone
from tests.multiworker import kit, stranger
from tests.multiworker.forks import loopback
from tests.null_driver import eventually
from tfmulti.errors import RequestError
from tfmulti.hardware.clusters import ports, socket_filters
from tfmulti.hardware.clusters.cluster import Cluster
from tfmulti.multiworker import proof
from tfmulti.multiworker.gate import Gate

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")

SHUT = {"answered": [], "bound": []}
SECRET = {"TFMULTI_SECRET": "what these workers share"}

# Stops when TensorFlow's server has just started, and again when the workers have met.
WORKER = """
import os, sys, tfmulti
from tfmulti.compat import workers
def pausing(*arguments, usual=workers.strategy):
    made = usual(*arguments)
    input("started\\n")
    return made
workers.strategy = pausing
with tfmulti.scope(devices="cpu") as strategy:
    input("met\\n")
    print(strategy.reduce("sum", strategy.run(lambda: 1.0), None).numpy(), flush=True)
    print(*strategy.cluster_resolver.cluster_spec().job_tasks("worker"), flush=True)
"""
# A gate before an echo server. For each line of input it sends as many bytes to the other worker.
STAND_IN = """
import json, os, socket, sys, threading
from tfmulti.hardware.clusters.cluster import Cluster
from tfmulti.multiworker.gate import Gate
config = json.loads(os.environ["TF_CONFIG"])
worker = config["task"]["index"]
allowed = os.environ.get("ALLOWED", "::1").split(",")
gate = Gate(Cluster(tuple(config["cluster"]["worker"]), worker, "TF_CONFIG", allowed=allowed))
with gate.opening(lambda: True) as route:
    server = socket.create_server(("", int(route[worker].split(":")[1])), reuse_port=True)
    input("started\\n")
def serve():
    while True:
        with server.accept()[0] as client:
            client.sendall(bytes([0, 0, 0, 4]))
            while data := client.recv(1 << 16):
                client.sendall(data)
threading.Thread(target=serve, daemon=True).start()
print("open", flush=True)
for line in sys.stdin:
    data, echo = b"data" + os.urandom(int(line)), b""
    with socket.create_connection(route[1 - worker].split(":")) as client:
        def send():
            client.sendall(data)
            client.shutdown(socket.SHUT_WR)
        threading.Thread(target=send, daemon=True).start()
        try:
            echo = client.makefile("rb").read()
        except ConnectionError:
            pass
    print("echoed" if echo[4:] == data else "cut", flush=True)
"""


@pytest.fixture
def start(tmp_path):
    """Starts a worker as a scheduler would, by `TF_CONFIG` alone."""
    with contextlib.ExitStack() as stack:

        def start(program, addresses, index, prefix=(), **variables):
            config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
            variables = {"HOME": str(tmp_path), "TF_CONFIG": json.dumps(config), **variables}
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            command = [*prefix, sys.executable, "-c", program]
            process = subprocess.Popen(
                command, env=kit.environment(**variables), text=True, **pipes
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def expect(process, line):
    said = process.stdout.readline()
    assert said == f"{line}\n", said or process.stderr.read()[-4000:]


def tell(process, line=""):
    print(line, file=process.stdin, flush=True)


def opened(process):
    expect(process, "started")
    tell(process)
    expect(process, "open")
    return process


def listening(*workers):
    """Every port of these workers and their children."""
    roots = [psutil.Process(worker.pid) for worker in workers]
    family = [each for root in roots for each in (root, *root.children(recursive=True))]
    sockets = [each for process in family for each in ports.sockets_of(process.pid)]
    return sorted({each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN})


@as_root
@pytest.mark.slow
@pytest.mark.core
def test_another_user_never_reaches_workers_that_needed_no_set_up(start):
    addresses = loopback(2)
    workers = [start(WORKER, addresses, index) for index in range(2)]
    for moment in ("started", "met"):
        for worker in workers:
            expect(worker, moment)
        found = listening(*workers)
        assert len(found) == 6
        if moment == "started":  # no relay answers yet on the other ports, so they keep us waiting
            assert stranger.visit(found, patience=0.5) == SHUT
        else:
            assert stranger.visit(found) == SHUT
            assert stranger.visit(found, user=0)["answered"] == []
        for worker in workers:
            tell(worker)
    for worker in workers:
        expect(worker, "2.0")
        expect(worker, " ".join(addresses))
        assert worker.wait(300) == 0


@as_root
@pytest.mark.thorough
def test_all_lets_another_user_in_and_says_so(start, tmp_path):
    worker = start(WORKER, loopback(2), 0, TFMULTI_ALLOWED_HOSTS="all")
    expect(worker, "started")
    [port] = listening(worker)
    assert stranger.visit([port])["answered"] == [port]
    worker.kill()
    assert f"whoever reaches port {port} can run code as you" in worker.stderr.read()
    assert not (tmp_path / ".tfmulti_secret").exists()


@pytest.mark.slow
def test_workers_without_a_common_secret_both_refuse_to_start(start, tmp_path):
    addresses, homes = loopback(2), [tmp_path / "a", tmp_path / "b"]
    for home in homes:
        home.mkdir()
    workers = [start(WORKER, addresses, i, HOME=str(home)) for i, home in enumerate(homes)]
    for worker in workers:
        expect(worker, "started")
    for worker in workers:
        tell(worker)
    for index, worker in enumerate(workers):
        errors = worker.communicate(timeout=300)[1]
        assert worker.returncode == 1
        assert f"does not share a secret with worker {1 - index} (127" in errors
        assert "Set TFMULTI_SECRET" in errors
        assert (homes[index] / ".tfmulti_secret").read_text().strip() not in errors


@pytest.mark.thorough
def test_a_worker_whose_relay_is_killed_says_so(forks, tmp_path):
    with forks.workers(tmp_path / "job", loopback(2), ["cut_off"]) as workers:
        eventually((tmp_path / "job/waiting").exists, 600)
        [relay] = psutil.Process(int(workers[1].file("pid").read_text())).children()
        relay.kill()
        (tmp_path / "job/unplugged").touch()
        assert [worker.wait() for worker in workers] == [1, 1]
        assert "The relay of worker 1" in workers[1].output


@as_root
def test_a_server_is_shut_to_another_user_while_it_starts_and_after(start):
    addresses = loopback(2)
    first, second = (start(STAND_IN, addresses, index) for index in range(2))
    opened(second)
    expect(first, "started")
    assert stranger.visit(listening(first), patience=0.2) == SHUT
    tell(first)
    expect(first, "open")
    assert stranger.visit(listening(first)) == SHUT
    tell(second, 20_000_000)
    expect(second, "echoed")


def test_relays_on_two_hosts_carry_data_and_turn_another_user_away(start, network):
    addresses = [f"{network.address(0)}:2222", f"[{network.address(1, 6)}]:2222"]
    both = {**SECRET, "ALLOWED": "10.77.0.0/24,fd77::/64"}
    first, second = (opened(start(STAND_IN, addresses, i, network.on(i), **both)) for i in (0, 1))
    for worker in (first, second):
        tell(worker, 20_000_000)
        expect(worker, "echoed")
    listed = subprocess.check_output(network.on(0, "ss", "-Hltn"), text=True)
    found = list(map(int, re.findall(r":(\d+) ", listed)))
    assert stranger.visit(found, prefix=network.on(0)) == SHUT
    private = [port for port in found if port != 2222]
    assert [network.knock(1, 0, port) for port in private] == ["ignored"] * 2


def test_a_process_that_has_a_workers_port_gets_no_data_and_no_secret(start):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        addresses = [*loopback(1), f"127.0.0.1:{squatter.getsockname()[1]}"]
        worker = opened(start(STAND_IN, addresses, 0, **SECRET))
        tell(worker, 1000)
        with squatter.accept()[0] as connection:
            connection.sendall(proof.GREETING + bytes(50 + 16 + 32))
            heard = connection.makefile("rb").read()
        expect(worker, "cut")
    assert len(heard) == 4 + 50 + 16 + 32  # a number, a card, a nonce and an HMAC
    assert b"data" not in heard
    assert SECRET["TFMULTI_SECRET"].encode() not in heard


def test_signals_and_idle_clients_leave_the_relay_working_and_it_ends_with_its_worker(start):
    addresses = loopback(2)
    first, second = (opened(start(STAND_IN, addresses, index, **SECRET)) for index in range(2))
    [relay] = psutil.Process(first.pid).children()
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):
        relay.send_signal(number)
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(socket.create_connection(addresses[0].split(":")))
        tell(second, 10)
        expect(second, "echoed")
    first.kill()
    eventually(lambda: gone(relay.pid))
    tell(second, 10)
    expect(second, "cut")
    opened(start(STAND_IN, addresses, 0, **SECRET))
    tell(second, 10)
    expect(second, "echoed")


def test_a_port_that_is_taken_is_named(monkeypatch):
    monkeypatch.setenv("TFMULTI_SECRET", SECRET["TFMULTI_SECRET"])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        gate = Gate(Cluster((address, "127.0.0.1:1"), 0, "TF_CONFIG"))
        with pytest.raises(RequestError, match=f"cannot listen at {address}"):
            gate.opening(lambda: True).__enter__()


@pytest.mark.parametrize(
    ("owner", "name", "value", "words"),
    [
        (sys, "platform", "darwin", "that needs Linux"),
        (socket_filters, "admit", lambda *_: None, "this system ignores socket filters"),
        (socket_filters, "prefer_first", lambda *_: None, "this system ignores socket filters"),
    ],
)
def test_a_port_that_cannot_be_guarded_is_refused(monkeypatch, owner, name, value, words):
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, value)
        with pytest.raises(RequestError, match=f"{words}.*TFMULTI_ALLOWED_HOSTS=all"):
            Gate(Cluster(("127.0.0.1:1", "127.0.0.1:2"), 0, "TF_CONFIG"))
        assert not ports.can_guard()
    assert ports.can_guard()
