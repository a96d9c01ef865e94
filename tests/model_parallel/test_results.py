"""A split model learns what plain Keras learns on one device."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops, optimizers

import tfmulti
from tests.model_parallel import kit
from tests.model_parallel.kit import (
    EXAMPLES,
    assert_close,
    assert_trains_the_same,
    floats,
    mlp,
    one_batch,
    regression,
)


@pytest.fixture(autouse=True)
def pipelined(request, caplog):
    """A model that fell back to whole batches would pass these tests for the wrong reason."""
    yield
    fell_back = any("is not used" in record.message for record in caplog.get_records("call"))
    assert fell_back == ("needs_the_whole_batch" in request.node.name)


@pytest.mark.core
@pytest.mark.parametrize(
    ("devices", "micro_batches"), [pytest.param(1, 2, marks=pytest.mark.thorough), (2, 1), (3, 4)]
)
@pytest.mark.slow
def test_fit_evaluate_and_predict(devices, micro_batches):
    def compile(model):
        optimizer = optimizers.AdamW(0.02, global_clipnorm=0.3, use_ema=True)
        model.compile(optimizer, "mse", weighted_metrics=[keras.metrics.RootMeanSquaredError()])

    x, y = regression()
    model, plain = assert_trains_the_same(
        lambda: mlp(kernel_regularizer="l2"),
        (x, y),
        compile,
        devices=devices,
        micro_batches=micro_batches,  # more than the last batch has examples
        fit_options={"sample_weight": np.abs(floats(EXAMPLES)), "validation_data": (x, y)},
    )
    assert len(model.split_plan.stages) == devices
    assert_close(*(each.predict(x, batch_size=11, verbose=0) for each in (model, plain)))
    assert_close(model(x).numpy(), plain(x).numpy())


def tangle():
    """Skips over cuts, two inputs, three outputs, a shared layer and nested models."""
    left, right = keras.Input((4,), name="left"), keras.Input((4,), name="right")
    tower = keras.Sequential([keras.Input((4,)), layers.Dense(5, "tanh"), layers.Dense(4)])
    inner = keras.Input((4,))
    deep = layers.Dense(4, name="deep")(layers.Dense(3, "tanh")(inner))
    block = keras.Model(inner, deep + inner, name="block")
    shared = layers.Dense(4, "tanh", name="shared")
    early = shared(tower(left) * tower(right))
    late = layers.Dense(4, name="late")(shared(block(early)))
    outputs = {
        "early": early,
        "sum": layers.Dense(2)(layers.Concatenate()([late, early, right])),
        "ignored": layers.Dense(1)(late),
    }
    return keras.Model({"left": left, "right": right}, outputs)


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_skips_shared_layers_nested_models_and_several_outputs(micro_batches):
    def compile(model):  # with weight decay, a gradient of zero differs from none
        model.compile(optimizers.SGD(0.1, weight_decay=0.5), {"early": "mae", "sum": "mse"})

    x = {"left": floats(9, 4), "right": floats(9, 4, seed=1)}
    y = {"early": floats(9, 4, seed=2), "sum": floats(9, 2, seed=3)}
    model, _ = assert_trains_the_same(
        tangle, (x, y), compile, devices=3, at=["deep", "late"], micro_batches=micro_batches
    )
    first, second, _ = model.split_plan.stages
    assert "shared" in first.layers
    assert "shared" not in second.layers
    assert second.layers[0] == "block/deep"


class Positions(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape=(200, shape[-1]))

    def call(self, x):
        return x + ops.take(self.table, ops.arange(ops.shape(x)[1]), axis=0)

    def compute_mask(self, x, mask):
        return mask


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_masks_and_the_sparse_gradients_of_tokens_and_positions(run_eagerly):
    def build():
        tokens = keras.Input((None,), dtype="int32")
        x = Positions()(layers.Embedding(9, 4, mask_zero=True)(tokens))
        x = layers.Add()([x, layers.GlobalAveragePooling1D(keepdims=True, name="pool")(x)])
        return keras.Model(tokens, layers.Dense(9, "softmax", name="head")(x))

    def compile(model):
        model.compile("adam", "sparse_categorical_crossentropy", run_eagerly=run_eagerly)

    random = np.random.default_rng(0)
    x = random.integers(1, 9, (EXAMPLES, 5)) * (np.arange(5) < random.integers(1, 6, (EXAMPLES, 1)))
    data = x, random.integers(0, 9, (EXAMPLES, 5))
    assert_trains_the_same(build, data, compile, devices=3, at=["pool", "head"], micro_batches=3)


def test_a_layer_may_look_its_table_up_twice_and_with_time_first():
    class Pairs(layers.Embedding):
        def call(self, tokens):
            turned = super().call(ops.transpose(tokens))
            return super().call(tokens) * ops.transpose(turned, [1, 0, 2])[:, ::-1]

    def build():
        return keras.Sequential([keras.Input((5,), dtype="int32"), Pairs(9, 4), layers.Dense(2)])

    data = np.random.default_rng(0).integers(0, 9, (10, 5)), floats(10, 5, 2)
    assert_trains_the_same(build, data, lambda m: m.compile("adam", "mse"), micro_batches=2)


@pytest.mark.parametrize("softmax", ["softmax", tf.nn.softmax])
def test_cross_entropy_still_sees_the_logits(softmax):
    def build():
        return keras.Sequential([keras.Input((4,)), layers.Dense(5), layers.Dense(3, softmax)])

    def compile(model):
        model.compile(optimizers.SGD(1e-5), "sparse_categorical_crossentropy")

    # Probabilities this small are clipped, and then give no gradient.
    data = 100 * floats(10, 4), np.arange(10) % 3
    assert_trains_the_same(build, data, compile, micro_batches=2)


def test_a_loss_that_couples_examples_and_a_custom_train_step():
    class Custom(keras.Model):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                similarity = ops.matmul(self(x, training=True), ops.transpose(y))
                loss = ops.sum(ops.logsumexp(similarity, 1) - ops.diagonal(similarity))
            self.optimizer.apply(
                tape.gradient(loss, self.trainable_weights), self.trainable_weights
            )
            return {"contrast": loss}

    def build():
        x = keras.Input((4,))
        return Custom(x, mlp()(x))

    assert_trains_the_same(build, one_batch(), lambda m: m.compile("sgd"), micro_batches=3)


@pytest.mark.parametrize("order", [1, 2])
def test_gradients_by_hand_reach_the_inputs(order):
    def gradients(model, x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            if order == 1:
                y = model(tf.tile(model(x), [1, 2]))
            else:
                with tf.GradientTape() as inner:
                    inner.watch(x)
                    y = model(x)
                y = inner.gradient(y, x)
            loss = tf.reduce_sum(y**2)
        return outer.gradient(loss, [x, *model.trainable_weights[:-1]])

    with kit.scope():
        model = tfmulti.split_model(kit.seeded(mlp), micro_batches=2)
    x = tf.constant(floats(5, 4))
    expected = gradients(kit.seeded(mlp)(), x)
    assert_close(tf.function(gradients)(model, x), expected)
    assert_close(gradients(model, x), expected)


class Penalty(layers.Layer):
    def call(self, x):
        self.add_loss(0.01 * ops.sum(x**2))
        return x


class Count(layers.Layer):
    def build(self, shape):
        self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x):
        self.calls.assign_add(1.0)
        return x


class Stash(layers.Layer):
    def call(self, x):
        self.last = x
        return x


class Gated(layers.Layer):
    """It mixes examples only once its gate has opened."""

    def build(self, shape):
        self.gate = self.add_weight(shape=(), initializer="zeros")

    def call(self, x):
        return x + self.gate * ops.mean(x, axis=0)


class Counted(layers.Layer):
    """It needs the batch size as a number."""

    def __init__(self, divides, **options):
        super().__init__(**options)
        self.divides = divides

    def call(self, x):
        return x / x.shape[0] if self.divides else tf.reshape(x, [x.shape[0], 6])

    def compute_output_shape(self, shape):
        return shape


def center():
    return layers.Lambda(lambda x: x - ops.mean(x, axis=0), name="odd")


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Penalty(name="odd"), "adds a loss"),
        (lambda: layers.ActivityRegularization(l2=0.1, name="odd"), "adds a loss"),
        (center, "mixes the examples"),
        (lambda: layers.Lambda(lambda x: x / ops.max(x), name="odd"), "mixes the examples"),
        (lambda: Gated(name="odd"), "mixes the examples of a batch (Mean)"),
        (lambda: Counted(divides=True, name="odd"), "depends on the batch size"),
        (lambda: Count(name="odd"), "updates its own state"),
        (lambda: Stash(name="odd"), "keeps a tensor"),
    ],
)
def test_a_layer_that_needs_the_whole_batch_gets_it(make, reason, caplog):
    assert_trains_the_same(lambda: mlp(make()), one_batch(), micro_batches=2)
    assert f"not used for training, because layer 'odd' {reason}" in caplog.text


def test_text_padded_to_the_longest_needs_the_whole_batch():
    def build():
        words = layers.TextVectorization(vocabulary=list("abcde"))
        pooled = [layers.Embedding(7, 3), layers.GlobalAveragePooling1D(), layers.Dense(2)]
        return keras.Sequential([keras.Input((), dtype="string"), words, *pooled])

    texts = tf.constant(["a"] * 5 + ["b c d e"] * 5)
    assert_trains_the_same(build, (texts, floats(10, 2)), micro_batches=2)


def test_text_of_a_set_length_and_a_masked_rnn_take_micro_batches():
    def build():
        words = layers.TextVectorization(vocabulary=list("abcde"), output_sequence_length=4)
        rest = [layers.Embedding(7, 3, mask_zero=True), layers.GRU(6, return_sequences=True)]
        return keras.Sequential([keras.Input((), dtype="string"), words, *rest])

    texts = tf.constant(["a"] * 5 + ["b c d e"] * 5)
    assert_trains_the_same(build, (texts, floats(10, 4, 6)), micro_batches=2)


def test_a_layer_may_need_its_batch_size_as_a_number():
    assert_trains_the_same(lambda: mlp(Counted(divides=False)), one_batch(), micro_batches=2)


def test_dropout_and_batch_norm_are_the_same_without_micro_batches():
    def build():
        return mlp(layers.BatchNormalization(), layers.Dropout(0.3))

    assert_trains_the_same(build, one_batch(), devices=3)


def test_batch_norm_sees_each_micro_batch_and_no_empty_one(caplog):
    def build():
        return mlp(layers.BatchNormalization(momentum=0.5, name="norm"), layers.Dropout(0.1))

    with kit.scope():
        model = tfmulti.split_model(kit.seeded(build), micro_batches=4)
    assert "statistics from each micro-batch" in caplog.text
    step = tf.function(
        lambda x: model(x, training=True), input_signature=[tf.TensorSpec((None, 4))]
    )
    plain = kit.seeded(build)()
    x = floats(9, 4)
    for pieces in ([3, 2, 2, 2], [1, 1]):
        assert step(x[: sum(pieces)]).shape == (sum(pieces), 2)
        for piece in np.split(x, np.cumsum(pieces))[:-1]:
            plain(piece, training=True)
        assert_close(model.get_weights(), plain.get_weights())


def test_a_nested_model_keeps_its_own_training_flag():
    def build():
        base = mlp(layers.BatchNormalization())
        x = keras.Input((4,))
        return keras.Model(x, base(Training()(x), training=False))

    class Training(layers.Layer):
        def call(self, x, training=None):
            return x * (2.0 if training else 1.0)

    x, _ = one_batch()
    assert_trains_the_same(build, one_batch(), at="b")
    plain = kit.seeded(build)()
    with kit.scope():
        model = tfmulti.split_model(kit.seeded(build), micro_batches=2)
    expected = np.concatenate([plain(half, training=True) for half in (x[:5], x[5:10])])
    assert_close(model(x[:10], training=True).numpy(), expected)


def test_mixed_precision_with_loss_scaling_and_accumulation():
    def compile(model):
        model.compile(optimizers.SGD(0.05, momentum=0.5, gradient_accumulation_steps=2), "mse")

    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model, _ = assert_trains_the_same(
            mlp, one_batch(), compile, micro_batches=2, tolerance=5e-3
        )
    finally:
        keras.config.set_dtype_policy(before)
    assert isinstance(model.optimizer, optimizers.LossScaleOptimizer)
    assert model.optimizer.iterations.numpy() > 0


def test_several_steps_per_execution():
    def compile(model):
        model.compile("adam", "mse", steps_per_execution=2)

    assert_trains_the_same(mlp, regression(), compile, micro_batches=2)
