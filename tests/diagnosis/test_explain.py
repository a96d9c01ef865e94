import inspect

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfmulti
from tests.training.kit import FIT, LABELS, TOKENS, X, built, embedded, mlp, net, on


class Ranked(layers.Layer):
    def call(self, x):
        return tf.cumsum(x, axis=0)


@pytest.mark.core
def test_counts_what_a_plain_model_communicates_and_trains_nothing(path):
    model = built(on(2), lambda: mlp(layers.BatchNormalization()))
    before = model.get_weights()
    found = tfmulti.explain(model, (X, LABELS), batch_size=8)
    assert (found.collectives, found.gathers, found.split_share) == (3, (), 1)
    assert "100% of the work on a batch of 8 is split" in str(found)
    np.testing.assert_equal(model.get_weights(), before)

    dense = built(on(2))
    assert tfmulti.explain(dense, (X, LABELS)).all_reduce_bytes == 4 * (dense.count_params() + 1)


def test_names_the_layer_and_the_line_of_a_gather():
    model = built(on(2), lambda: net(Ranked(name="ranked")))
    found = tfmulti.explain(model, tf.data.Dataset.from_tensors((X, LABELS)))
    [gather] = found.gathers
    line = inspect.getsourcelines(Ranked)[1] + 2
    assert (gather.op, gather.layer, gather.bytes) == ("Cumsum", "ranked", X.nbytes)
    assert gather.line == f"{__file__}:{line}"
    assert ">ranked</td>" in found._repr_html_()


def test_tells_sparse_gradients_from_activations():
    found = tfmulti.explain(built(on(2), embedded), (TOKENS, TOKENS % 3))
    assert found.gathers == ()
    assert found.sparse_gradient_bytes == TOKENS.size * (4 * 4 + 4)


def test_explains_a_step_and_a_model_that_is_not_compiled():
    with on(2)():
        model, step = mlp(), tfmulti.step(lambda x, y: tf.reduce_sum(x))
    assert tfmulti.explain(model, X).collectives == 0
    assert tfmulti.explain(step, (X, LABELS)).all_reduce_bytes == 4
    assert tfmulti.explain(step, (X, LABELS[:3])).examples == len(X)
    assert "not split" in str(tfmulti.explain(model, X[:1]))


def test_fit_warns_once_if_much_of_the_work_runs_whole(caplog):
    def masked(x):
        kept = tf.boolean_mask(x, x[:, 0] > -9)
        return x + tf.reduce_mean(tf.sort(tf.tile(kept, [1, 1000]), 0))

    built(on(2)).fit(X, LABELS, **FIT)
    assert "whole batch" not in caplog.text
    caplog.clear()
    built(on(2), lambda: net(layers.Lambda(masked, name="masked"))).fit(X[:20], LABELS[:20], **FIT)
    [line] = caplog.messages
    assert "on the whole batch" in line and "in masked (" in line and "tfmulti.explain" in line


@pytest.mark.parametrize(
    ("devices", "arguments", "message"),
    [
        (1, lambda model: (model, X), "virtual_devices=2"),
        (2, lambda model: (mlp, X), "takes a Keras model"),
        (2, lambda model: (model, iter(())), "no examples"),
        (2, lambda model: (model, (X, LABELS[:3])), "differ in length"),
    ],
)
def test_bad_arguments(devices, arguments, message):
    with pytest.raises(tfmulti.Error, match=message):
        tfmulti.explain(*arguments(built(on(devices))))
