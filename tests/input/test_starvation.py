"""The warning that the devices wait for input. The waits are given, and never timed."""

import pytest

from tests.diagnosis.kit import fit, net, repeated, scope
from tfmulti.input.starvation import Meter

pytestmark = pytest.mark.core


def test_a_plain_fit_warns_once_of_starvation(path, caplog, monkeypatch):
    record = Meter.record
    monkeypatch.setattr(Meter, "record", lambda meter, *_: record(meter, 0.08, 0.01))
    with scope(2):
        model = net(8)
    slow = repeated(5, 11)
    model.evaluate(slow, verbose=0)
    assert "starved" not in caplog.text
    fit(model, slow, epochs=2)
    assert caplog.text.count("starved") == 1


@pytest.mark.parametrize(
    ("waits", "worked", "warns"),
    [
        ([0.05] * 30, 0.01, True),
        ([0, 0, 0, 0.3] * 8, 0.02, True),  # a loader whose workers deliver together
        ([0.001] * 3000, 0.0005, False),  # tiny steps
        ([0.01] * 30, 0.1, False),
        ([0.005] * 4 + [9] + [0.005] * 30, 0.05, False),  # one stall
    ],
)
def test_what_counts_as_starved(waits, worked, warns, caplog):
    meter = Meter("model")
    for waited in waits:
        meter.record(waited, worked)
    assert caplog.text.count("starved") == warns
    assert "cache" not in caplog.text  # after a random map, that would freeze the augmentation
