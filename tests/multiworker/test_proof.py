"""The proof between two ends of a socket pair."""

import concurrent.futures
import socket

import pytest

from tfmulti.multiworker.proof import Prover, UnprovenError

KEYS = [b"k" * 32] * 3


def prover(worker, keys):
    return Prover(worker, keys, bytes(32), 1)


class Recording:
    def __init__(self, connection):
        self.recv, self._connection, self.sent = connection.recv, connection, b""

    def sendall(self, data):
        self.sent += data
        self._connection.sendall(data)


def meet(caller, listener, target, known=None):
    """The outcome at each end, and what each sent."""
    left, right = socket.socketpair()
    ends = Recording(left), Recording(right)
    with left, right, concurrent.futures.ThreadPoolExecutor(2) as pool:
        both = (
            pool.submit(caller.call, ends[0], target, known),
            pool.submit(listener.answer, ends[1]),
        )
        return *(each.exception() or each.result() for each in both), *(end.sent for end in ends)


def test_data_flows_only_once_the_caller_knew_the_listener_before():
    caller, listener = prover(0, KEYS), prover(1, KEYS)
    known, is_open, *sent = meet(caller, listener, 1)
    assert is_open is False
    assert KEYS[0] not in b"".join(sent)
    assert meet(caller, listener, 1, known)[:2] == (known, True)
    assert meet(caller, prover(1, KEYS), 1, known)[1] is False  # it has been started again


@pytest.mark.parametrize(
    "listener", [prover(1, [b"other"] * 3), prover(2, KEYS)], ids=["another key", "another worker"]
)
def test_both_ends_refuse(listener):
    called, answered, _, sent = meet(prover(0, KEYS), listener, 1)
    assert (type(called), called.worker) == (UnprovenError, 1)
    assert (type(answered), answered.worker) == (UnprovenError, 0)
    assert sent.endswith(bytes(32))  # nothing that was made from the key


def test_a_recorded_proof_is_of_no_use():
    caller, listener = prover(0, KEYS), prover(1, KEYS)
    known = meet(caller, listener, 1)[0]
    _, _, called, answered = meet(caller, listener, 1, known)
    for recorded, end in [
        (called, listener.answer),
        (answered, lambda s: caller.call(s, 1, known)),
    ]:
        left, right = socket.socketpair()
        with left, right, pytest.raises(UnprovenError):
            left.sendall(recorded)
            end(right)
