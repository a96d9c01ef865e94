"""Variables that are sharded over real workers, of which only the chief reads, writes or saves."""

import keras
import pytest

from tests.multiworker import kit
from tests.multiworker.sharding import program
from tests.training.kit import assert_same, plain, result


@pytest.mark.parametrize(
    ("shard", "workers"),
    [("weights", 2), *(pytest.param("optimizer", n, marks=pytest.mark.thorough) for n in (2, 3))],
)
@pytest.mark.slow
def test_workers_match_one_device_and_the_chief_saves_alone(shard, workers, tmp_path, monkeypatch):
    done = kit.launch_module(tmp_path, workers, ["tests.multiworker.sharding", shard])
    assert done.returncode == 0, done.stderr[-6000:]
    (tmp_path / "plain").mkdir()
    monkeypatch.chdir(tmp_path / "plain")
    want = program(plain, is_chief=True)
    for got in kit.results(tmp_path, workers, done.stderr, "sharding"):
        assert_same(got, want, 5e-4)
    for name in ("checkpoint.keras", "alone.keras"):
        ours, theirs = (keras.models.load_model(file) for file in (tmp_path / name, name))
        assert_same(result(ours), result(theirs), 5e-4)
        slots = (dict(enumerate(v.numpy() for v in m.optimizer.variables)) for m in (ours, theirs))
        assert_same(*slots, 5e-4)
