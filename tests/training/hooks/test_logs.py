"""A step's results stay on the devices unless a callback reads them."""

import functools

import keras
from keras.src.utils import python_utils

from tests.training.kit import LABELS, X, built, on


def test_logs_reach_the_host_only_for_a_callback_that_reads_them(monkeypatch):
    model, seen, read = built(on(2)), [], []
    usual = python_utils.pythonify_logs
    monkeypatch.setattr(python_utils, "pythonify_logs", lambda x: read.append(x) or usual(x))

    def reads(call, **options):
        read.clear()
        call(X, **{"batch_size": 2, "verbose": 0, **options})
        return sum(map(bool, read))

    class Old(keras.callbacks.Callback):
        def on_batch_end(self, batch, logs=None):
            seen.append(logs["loss"])

    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: seen.append(logs["loss"]),
        on_test_batch_end=lambda _, logs: seen.append(logs["loss"]),
        on_predict_batch_end=lambda _, logs: seen.append(logs["outputs"]),
    )
    fit, evaluate = (functools.partial(call, y=LABELS) for call in (model.fit, model.evaluate))
    for call in (fit, evaluate, model.predict):
        reads(call)  # tracing also reads logs in older Keras
        assert reads(call, callbacks=[note]) - reads(call) == 12
    assert reads(fit, callbacks=[Old()]) - reads(fit) == 12
    assert reads(fit, verbose=1) - reads(fit, verbose=2) == 12
    assert len(seen) == 4 * 12
