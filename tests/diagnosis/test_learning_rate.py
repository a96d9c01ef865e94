import zipfile

import keras
import numpy as np
import pytest

import tfmulti
from tests.diagnosis.kit import net

pytestmark = pytest.mark.core


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({}, [0.4, 0.4, 0.4, 0.4]),
        ({"rule": "sqrt"}, [0.2, 0.2, 0.2, 0.2]),
        ({"warmup_steps": 10}, [0.1, 0.25, 0.4, 0.4]),
        ({"warmup_steps": 10.0, "rule": "sqrt"}, [0.1, 0.15, 0.2, 0.2]),
    ],
)
def test_the_rules(options, rates):
    schedule = tfmulti.scaled_learning_rate(0.1, base_batch_size=32, batch_size=128, **options)
    assert [float(schedule(step)) for step in (0, 5, 10, 10**6)] == pytest.approx(rates)


def test_a_saved_model_needs_no_tfmulti(tmp_path):
    schedule = tfmulti.scaled_learning_rate(
        np.float32(0.5), base_batch_size=np.int64(2), batch_size=8, warmup_steps=4
    )
    net(8, optimizer=keras.optimizers.SGD(schedule)).save(tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras") as file:
        assert b"tfmulti" not in file.read("config.json")
    loaded = keras.saving.load_model(tmp_path / "model.keras").optimizer
    loaded.iterations.assign(2)
    assert float(loaded.learning_rate) == pytest.approx(1.25)


@pytest.mark.parametrize(
    "wrong",
    [{"rate": 0}, {"rate": "1e-3"}, {"rule": "cube"}, {"batch_size": 0}, {"warmup_steps": 0.1}],
)
def test_wrong_arguments_are_named(wrong):
    with pytest.raises(tfmulti.Error, match=f"^{next(iter(wrong))} (must|is)"):
        tfmulti.scaled_learning_rate(**{"rate": 1, "base_batch_size": 1, "batch_size": 2, **wrong})
