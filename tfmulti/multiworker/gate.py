"""Start TensorFlow's server so that only workers with the job's secret can talk to it."""

import contextlib
import dataclasses
import ipaddress
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from tfmulti import lifetimes
from tfmulti.errors import RequestError
from tfmulti.hardware.clusters import ports, secret, socket_filters
from tfmulti.hardware.clusters.cluster import Cluster
from tfmulti.multiworker import relay
from tfmulti.multiworker.firewall import Firewall

_RELAY = f"import sys; sys.path += sys.argv[1:]; import {relay.__name__} as relay; relay.main()"
_LINGER = 10.0  # seconds that a worker with another secret gets to find that out too


class Gate:
    """This worker's ports and its relay."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._news: dict[str, set[int]] = {relay.UNPROVEN: set(), relay.TURNED_AWAY: set()}
        self.has_failed = False  # whether the relay has ended before the worker
        try:
            self._private = ports.PrivatePort()
        except OSError as error:
            raise _unguarded(error) from None
        self._keys, self._origin = secret.keys(cluster, os.environ)

    @contextlib.contextmanager
    def opening(self, all_here: Callable[[], bool]) -> Iterator[list[str]]:
        """Around the start of the server. Yields the addresses that it must use."""
        cluster = self._cluster
        with self._listen(all_here) as inbound, socket.socket() as outbound:
            socket_filters.admit(outbound, [ipaddress.ip_network("127.0.0.0/8")])
            outbound.bind(("", 0))  # each other worker has a loopback address of its own
            outbound.listen(socket.SOMAXCONN)
            os.dup(outbound.fileno())  # if the relay is killed, no one else may get this port
            port = outbound.getsockname()[1]
            route = [f"{relay.host_for(worker)}:{port}" for worker in range(len(cluster.addresses))]
            route[cluster.worker] = f"127.0.0.1:{self._private.number}"
            try:
                with self._private.starting():
                    yield route
                self._start_relay(inbound.fileno(), outbound.fileno())
            except OSError as error:
                raise _unguarded(error) from None

    def refuse_strangers(self, names: Callable[[list[int]], str]) -> None:
        """Raise if something has answered at a worker's address without proving the secret."""
        if not (unproven := self._news[relay.UNPROVEN]):
            return
        deadline = time.monotonic() + _LINGER
        while unproven - self._news[relay.TURNED_AWAY] and time.monotonic() < deadline:
            time.sleep(0.1)
        raise RequestError(
            f"This worker does not share a secret with {names(sorted(unproven))}, so it refuses to "
            f"start. Its own comes from {self._origin}. Either the other has another secret or "
            "another list of workers, or a program outside this job has its port. "
            f"{secret.HOW_TO_GIVE}"
        )

    def _listen(self, all_here: Callable[[], bool]) -> socket.socket:
        cluster = self._cluster
        firewall = Firewall([*cluster.hosts, *cluster.allowed])
        listener = ports.unbound(ports.families()[0])
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(("", cluster.port))
            firewall.enforce(listener, all_here)
            listener.listen(socket.SOMAXCONN)
        except OSError as error:
            listener.close()
            raise cannot_listen(cluster, str(error.strerror)) from None
        return listener

    def _start_relay(self, inbound: int, outbound: int) -> None:
        paths = [str(Path(__file__).parents[2]), *map(str, sys.path)]
        # It inherits the mask. A scheduler signals every process, and workers then still talk.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _RELAY, *paths],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                # With the holder, no one else gets the private port while the relay may dial it.
                pass_fds=[inbound, outbound, self._private.holder.fileno()],
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        assert process.stdin
        assert process.stdout
        orders = relay.Orders(
            os.getpid(),
            self._cluster.worker,
            list(self._cluster.addresses),
            [key.hex() for key in self._keys],
            self._private.number,
            inbound,
            outbound,
        )
        process.stdin.write(json.dumps(dataclasses.asdict(orders)).encode() + b"\n")
        process.stdin.flush()
        # A daemon thread that reads a buffered pipe holds a lock that Python's exit needs.
        news = open(os.dup(process.stdout.fileno()), "rb", buffering=0)  # noqa: SIM115
        if not news.readline().startswith(relay.READY.encode()):
            raise OSError("its relay did not start, and printed why above")
        threading.Thread(target=self._read, args=(news,), name="tfmulti-gate", daemon=True).start()
        lifetimes.at_exit(lambda: _stop(process))

    def _read(self, news: IO[bytes]) -> None:
        with news:
            for line in news:
                kind, worker = line.decode().split()
                self._news[kind] = self._news[kind] | {int(worker)}
        self.has_failed = True


def cannot_listen(cluster: Cluster, cause: str) -> RequestError:
    """For a worker whose port is taken."""
    return RequestError(
        f"Worker {cluster.worker} cannot listen at {cluster.addresses[cluster.worker]}, from "
        f"{cluster.source}: {cause}. End the program that has the port, which may be a worker of "
        "an earlier run, or choose other ports with --worker_hosts."
    )


def _unguarded(cause: OSError) -> RequestError:
    return RequestError(
        f"Cannot keep others from this worker's port: {cause}. Whoever reached it could run code "
        "as you. If you trust every user of this machine and its network, set "
        "TFMULTI_ALLOWED_HOSTS=all on every worker."
    )


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """Wait for the relay, so that the worker's port is free once the worker has ended."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.communicate(b"\n", timeout=10)
    process.kill()
