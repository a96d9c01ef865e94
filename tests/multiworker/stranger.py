"""A gRPC client of another user, for the ports of workers that a test has started."""

import contextlib
import json
import os
import socket
import subprocess
import sys

NOBODY = 65534
HELLO = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0]) + bytes(64)


def visit(ports, user=NOBODY, patience=60, prefix=()):
    """The ports on which an HTTP/2 server answered, and those that the user could bind."""
    command = [*prefix, sys.executable, "-I", "-S", __file__, json.dumps([ports, user, patience])]
    return json.loads(subprocess.check_output(command, timeout=300))


def _answers(host, port):
    with contextlib.suppress(OSError), socket.socket(_family(host)) as client:
        client.settimeout(0.2)  # for a port that drops packets
        client.connect((host, port))
        client.settimeout(socket.getdefaulttimeout())
        client.sendall(HELLO)
        return client.makefile("rb").read(4)[3:] == b"\x04"  # a SETTINGS frame
    return False


def _binds(host, port):
    with contextlib.suppress(OSError), socket.socket(_family(host)) as own:
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
            own.setsockopt(socket.SOL_SOCKET, option, 1)
        own.bind((host, port))
        return True
    return False


def _family(host):
    return socket.AF_INET6 if b":" in host else socket.AF_INET


if __name__ == "__main__":
    ports, user, patience = json.loads(sys.argv[1])
    socket.setdefaulttimeout(patience)
    os.setuid(user)  # only now, since that user may be unable to read this Python
    dialed = [b"127.0.0.1", b"127.1.0.1", b"127.1.0.2", b"::ffff:127.1.0.2"]
    found = {
        "answered": [port for port in ports if any(_answers(h, port) for h in [*dialed, b"::1"])],
        "bound": [port for port in ports if any(_binds(h, port) for h in [*dialed, b"::"])],
    }
    print(json.dumps(found))
