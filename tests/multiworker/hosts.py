"""Hosts on a private network: network namespaces and a bridge that are made here and removed."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest

CONNECT = """
import socket, sys
try:
    socket.create_connection((sys.argv[1], int(sys.argv[2])), float(sys.argv[3])).close()
    print("accepted")
except ConnectionRefusedError:
    print("closed")
except TimeoutError:
    print("ignored")
"""


def ip(*words):
    subprocess.run(["ip", *" ".join(words).split()], check=True, capture_output=True, text=True)


class Network:
    """Host N has 10.77.0.(N+1) and fd77::(N+1). No link leads to the machine's own network."""

    def __init__(self, stack, count):
        self.switch, *self.names = (f"tfmulti-{os.getpid()}-{n}" for n in ["sw", *range(count)])
        for name in (self.switch, *self.names):
            ip("netns add", name)
            stack.callback(ip, "netns delete", name)
        ip("-n", self.switch, "link add name switch up type bridge")
        for host, name in enumerate(self.names):
            ip("-n", self.switch, f"link add port{host} up type veth peer name eth0 netns", name)
            ip("-n", name, f"address add {self.address(host)}/24 dev eth0")
            ip("-n", name, f"address add {self.address(host, 6)}/64 dev eth0 nodad")
            ip("-n", name, "link set eth0 up")
            ip("-n", name, "link set lo up")
            self.plug(host)

    def address(self, host, version=4):
        return f"10.77.0.{host + 1}" if version == 4 else f"fd77::{host + 1}"

    def plug(self, host):
        ip("-n", self.switch, f"link set port{host} master switch")

    def unplug(self, host):
        """Its packets vanish, and it is not told."""
        ip("-n", self.switch, f"link set port{host} nomaster")

    def on(self, host, *command):
        return ["ip", "netns", "exec", self.names[host], *map(str, command)]

    def knock(self, source, target, port, version=4):
        """Returns "accepted" or "ignored". A closed port first shows that packets pass."""

        def attempt(port, seconds):
            arguments = (CONNECT, self.address(target, version), port, seconds)
            command = self.on(source, sys.executable, "-ISc", *arguments)
            return subprocess.check_output(command, text=True).strip()

        assert attempt(1, 60) == "closed"
        return attempt(port, 0.5)


@contextlib.contextmanager
def network(count):
    if not shutil.which("ip"):
        pytest.skip("needs `ip`, from iproute2")
    with contextlib.ExitStack() as stack:
        try:
            made = Network(stack, count)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.strip()}")
        yield made
