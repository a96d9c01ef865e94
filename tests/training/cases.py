"""The conformance table. A case takes a scope and returns numbers that must not depend on it."""

import functools
import tempfile

import keras
import numpy as np
import scipy.sparse
import tensorflow as tf
from keras import layers, losses, metrics, ops, optimizers, regularizers

import tfmulti
from tests.training import programs
from tests.training.kit import (
    FIT,
    LABELS,
    ONE_HOT,
    ROWS,
    SPARSE,
    TARGETS,
    TOKENS,
    WEIGHTS,
    X,
    built,
    embedded,
    mlp,
    net,
    result,
    sgd,
    trained,
)
from tests.training.programs import Custom, Penalty, errors, mean_error

Crossentropy = losses.SparseCategoricalCrossentropy
Norm = functools.partial(layers.BatchNormalization, momentum=0.6)
CASES = {}


def fits(name, **options):
    CASES[name] = functools.partial(trained, **options)


def case(function):
    CASES[function.__name__] = function
    return function


def custom(name, *args, cls=Custom, **kwargs):
    fits(name, build=lambda: cls(*args, **kwargs), data=(X, TARGETS), loss=None)


def two_outputs():
    inputs = {"a": keras.Input((4,), name="a"), "b": keras.Input((3,), name="b")}
    hidden = layers.Dense(5, "tanh")(layers.concatenate([inputs["a"], inputs["b"]]))
    heads = {"p": layers.Dense(3, "softmax", name="p"), "q": layers.Dense(3, name="q")}
    return keras.Model(inputs, {name: head(hidden) for name, head in heads.items()})


# Batches
fits("uneven", metrics=["accuracy"], fit={"validation_data": (X[:13], LABELS[:13])})
fits("two_rows_a_batch", fit={"batch_size": 2, "epochs": 1}, metrics=["accuracy"])
fits("validation_split", fit={"validation_split": 0.3, "validation_batch_size": 4})
fits("steps_per_execution", steps_per_execution=2, metrics=["accuracy"])
fits("eager", run_eagerly=True, build=lambda: mlp(Norm()), metrics=["accuracy"])
fits("lazy_layers", build=programs.Lazy)
fits("unbuilt_sequential", build=lambda: keras.Sequential([Norm(), layers.Dense(3, "softmax")]))

# Losses
fits("sum", loss=Crossentropy(reduction="sum"), optimizer=lambda: optimizers.SGD(0.01))
fits("no_reduction", loss=Crossentropy(reduction=None), optimizer=lambda: optimizers.SGD(0.01))
fits("class_weight", fit={"class_weight": {0: 0.2, 1: 4.0, 2: 1.0}})
fits(
    "weighted_mean",
    loss=Crossentropy(reduction="mean_with_sample_weight"),
    fit={"sample_weight": WEIGHTS * (np.arange(ROWS) > 5)},
    weighted_metrics=["accuracy"],
)
fits("ignore_class", loss=Crossentropy(ignore_class=0), build=embedded, data=(TOKENS, TOKENS % 3))
fits(
    "masks",
    build=lambda: embedded(layers.GRU(3, return_sequences=True), mask_zero=True),
    data=(TOKENS * (np.arange(ROWS) > 5)[:, None], TOKENS % 3),  # one slice is all padding
    metrics=["accuracy"],
)
fits(
    "masks_and_weights",
    build=lambda: embedded(mask_zero=True),
    data=(TOKENS, TOKENS % 3),
    loss=Crossentropy(reduction="mean_with_sample_weight"),
    fit={"sample_weight": WEIGHTS[:, None] * np.ones((1, 5), "float32")},
)
fits(
    "two_outputs",
    build=two_outputs,
    data=({"a": X, "b": TARGETS}, {"p": LABELS, "q": TARGETS}),
    loss={"p": SPARSE, "q": programs.contrastive},
    loss_weights={"p": 1.0, "q": 0.3},
    metrics={"p": ["accuracy"], "q": ["mae"]},
)
fits(
    "regularizers",
    build=lambda: net(kernel_regularizer="l2", activity_regularizer=regularizers.L1L2(0.02, 0.1)),
)
fits("add_loss_mean", build=lambda: mlp(Penalty(lambda x: ops.mean(x**2)), Norm()))
fits("add_loss_sum", build=lambda: mlp(Penalty(lambda x: ops.sum(x**2))))
fits("add_loss_rows", build=lambda: mlp(Penalty(lambda x: ops.sum(x**2, axis=1))))
fits("scalar_loss", data=(X, TARGETS), loss=lambda y, p: ops.sqrt(ops.mean((y - p) ** 2)))
fits("rowwise_loss", data=(X, TARGETS), loss=lambda y, p: ops.sum((y - p) ** 4, axis=1))
fits("contrastive", data=(X, TARGETS), loss=programs.contrastive, fit={"sample_weight": WEIGHTS})
fits("balanced", data=(X, ONE_HOT), loss=programs.balanced, build=lambda: mlp(Norm()))
fits("masked_mean", build=embedded, data=(TOKENS, TOKENS % 3), loss=programs.masked_mean)
fits(
    "gathered_with_mask",
    build=lambda: embedded(mask_zero=True),
    data=(TOKENS, np.eye(3)[TOKENS % 3]),
    loss=lambda y, p: ops.sum((y - p + ops.mean(p, axis=0)) ** 2, axis=-1),
)

fits(
    "one_number_a_row",
    build=lambda: keras.Sequential([keras.Input((4,)), layers.Dense(1), layers.Reshape(())]),
    data=(X, TARGETS[:, 0]),
    loss="mse",
    metrics=["mae", "cosine_similarity"],
    fit={"sample_weight": WEIGHTS},
)
fits("loss_with_a_weight", build=programs.Tempered, data=(X, TARGETS), loss=None)

# Optimizers
fits("clipnorm", optimizer=lambda: sgd(clipnorm=0.05))
fits("clipvalue", optimizer=lambda: sgd(clipvalue=0.01))
fits("global_clipnorm", optimizer=lambda: sgd(global_clipnorm=0.05, weight_decay=0.1))
fits("accumulation", optimizer=lambda: optimizers.Adam(0.01, gradient_accumulation_steps=2))
fits("ema", optimizer=lambda: sgd(use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=4))
fits("schedule", optimizer=lambda: optimizers.SGD(optimizers.schedules.CosineDecay(0.3, 5)))
fits("constraint", build=lambda: net(kernel_constraint=keras.constraints.MaxNorm(0.5)))
fits("fixed_loss_scale", optimizer=lambda: sgd(loss_scale_factor=64.0))
fits(
    "sparse_gradients",
    build=embedded,
    data=(TOKENS, TOKENS % 3),
    optimizer=lambda: optimizers.Adam(0.01, clipnorm=0.1),
)
fits(
    "rate_callback",
    fit={"callbacks": [keras.callbacks.LearningRateScheduler(lambda e: 0.3 - e / 4)]},
)

# Batch norm
fits("batch_norm", build=lambda: mlp(Norm(), layers.Dense(1), Norm()))
fits("batch_norm_synchronized", build=lambda: mlp(Norm(synchronized=True)))
fits("batch_norm_frozen", build=lambda: mlp(Norm(trainable=False)))
fits("batch_norm_masked", build=lambda: embedded(Norm(), mask_zero=True), data=(TOKENS, TOKENS % 3))
fits(
    "batch_norm_images",
    build=lambda: net(layers.Conv2D(2, 1), Norm(axis=1), layers.Flatten(), shape=(2, 2, 1)),
    data=(X.reshape(-1, 2, 2, 1), LABELS),
)

# Steps of the user's
custom("step_mean", mean_error)
custom("step_sum", lambda *batch: 0.1 * ops.sum(errors(*batch)))
custom("step_row_targets", lambda *batch: 0.1 * errors(*batch))
custom("step_average_loss", lambda *batch: tf.nn.compute_average_loss(errors(*batch)))
custom("step_average_of_11", lambda *b: tf.nn.compute_average_loss(errors(*b), None, 11))
custom("step_clips", mean_error, lambda grads: tf.clip_by_global_norm(grads, 0.05)[0])
custom("step_adversarial", programs.adversarial)
custom("step_in_tf_function", mean_error, cls=programs.Decorated)
custom(
    "step_logs",
    mean_error,
    logs=lambda x, _: {"rows": tf.shape(x)[0], "top": ops.max(x), "total": ops.sum(x)},
)
fits(
    "step_gradient_penalty",
    build=lambda: Custom(programs.with_gradient_penalty),
    data=(X, TARGETS),
    loss=None,
)
custom("log_from_a_metric", mean_error, cls=programs.Rooted)
custom("loss_from_a_metric", programs.over_its_running_mean)
fits("step_counts", build=programs.Counting, data=(X, TARGETS), loss=None)
fits("state_on_the_model", build=programs.Remembering)
fits("gan", build=programs.Gan, data=(X, TARGETS), loss=None)
fits("vae", build=programs.Vae, data=(X,), loss=None, fit={"validation_split": 0.2})

# Metrics
fits(
    "own_metrics",
    data=(X, ONE_HOT),
    loss="mse",
    metrics=[lambda y, p: ops.max(p), programs.balanced, lambda y, p: p[:, 0] * y[:, 0]],
)


@case
def metric_objects(scope):
    made_outside = [programs.Worst(), metrics.AUC(name="auc"), metrics.F1Score("macro")]
    return trained(scope, (X, ONE_HOT), loss="mse", metrics=made_outside)


@case
def logs_of_each_batch(scope):
    seen = []
    spy = keras.callbacks.LambdaCallback(on_train_batch_end=lambda i, logs: seen.append((i, logs)))
    built(scope, metrics=["accuracy"]).fit(X, LABELS, callbacks=[spy], **FIT)
    return {"logs": [[i, logs["loss"], logs["accuracy"]] for i, logs in seen]}


@case
def overflow_on_one_replica(scope):
    x = X.copy()
    x[10] = 1e30
    scaled = lambda: optimizers.LossScaleOptimizer(sgd(), dynamic_growth_steps=2)  # noqa: E731
    model = built(scope, lambda: net(activation=None), scaled, "mse")
    model.fit(x, TARGETS, **FIT)
    return {**result(model), "scale": model.optimizer.dynamic_scale.numpy()}


# Inputs
def fed(scope, data, predict=None, **options):
    model = built(scope, **options)
    outcome = result(model, model.fit(data(), epochs=1, shuffle=False, verbose=0))
    outcome["evaluate"] = model.evaluate(data(), verbose=0)
    outcome["predict"] = model.predict((predict or data)(), verbose=0)
    return outcome


def batched(*columns):
    return lambda: tf.data.Dataset.from_tensor_slices(columns).batch(11)


def pieces():
    return [(X[a:b], LABELS[a:b]) for a, b in [(0, 1), (1, 9), (9, 11), (11, 23)]]


@case
def dataset(scope):
    return fed(scope, batched(X, LABELS, WEIGHTS))


@case
def generator(scope):
    return fed(scope, lambda: (piece for piece in pieces()))


@case
def py_dataset(scope):
    class Pieces(keras.utils.PyDataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return pieces()[index]

    return fed(scope, Pieces)


@case
def seeded_shuffle(scope):
    model = built(scope)
    data = tf.data.Dataset.from_tensor_slices((X, LABELS)).shuffle(ROWS, seed=1).batch(11)
    return result(model, model.fit(data, epochs=3, shuffle=False, verbose=0))


@case
def cached_in_a_file(scope):
    model = built(scope)
    with tempfile.TemporaryDirectory() as folder:
        data = batched(X, LABELS)().cache(f"{folder}/rows")
        return result(model, model.fit(data, epochs=3, shuffle=False, verbose=0))


@case
def steps_per_epoch(scope):
    model = built(scope)
    data = batched(X, LABELS)().repeat()
    return result(model, model.fit(data, epochs=3, steps_per_epoch=2, shuffle=False, verbose=0))


@case
def booleans(scope):
    return fed(scope, batched(X > 0, LABELS), build=lambda: net(dtype="bool"))


@case
def strings_of_any_length(scope):
    text = [" ".join(f"w{token}" for token in row if token) for row in TOKENS]

    def build():
        words = layers.TextVectorization(vocabulary=[f"w{i}" for i in range(1, 7)])
        pooled = layers.GlobalAveragePooling1D()
        return net(words, layers.Embedding(8, 4), pooled, shape=(), dtype="string")

    return fed(scope, batched(text, LABELS), build=build)


@case
def ragged(scope):
    class Bag(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = net(shape=(8,))

        def call(self, tokens):
            return self.head(tf.reduce_sum(tf.one_hot(tokens, 8), axis=1))

    return fed(scope, batched(tf.RaggedTensor.from_tensor(TOKENS, padding=0), LABELS), build=Bag)


@case
def sparse(scope):
    def build():
        return keras.Sequential([keras.Input((4,), sparse=True), layers.Dense(3, "softmax")])

    return trained(scope, (scipy.sparse.csr_matrix(X * (X > 0)), LABELS), build=build)


@case
def sequences_of_any_length(scope):
    def data():
        return ((TOKENS[:rows, :n], LABELS[:rows]) for rows, n in [(5, 2), (6, 4), (2, 5), (7, 1)])

    pool = layers.GlobalMaxPooling1D
    return fed(scope, data, build=lambda: net(layers.Embedding(8, 4), pool(), shape=(None,)))


@case
def predict_structures(scope):
    model = built(scope, two_outputs, loss=None, steps_per_execution=2)
    return model.predict({"a": X, "b": TARGETS}, batch_size=11, verbose=0)


@case
def on_batch(scope):
    def build():  # a lone example normalizes to zeros, so without a bias all classes would tie
        return net(layers.Dense(6, "tanh"), Norm(), bias_initializer="random_normal")

    model = built(scope, build, metrics=["accuracy"])
    logs = [model.train_on_batch(x, y) for x, y in pieces()]
    logs.append(model.train_on_batch(X, LABELS, class_weight={0: 2.0, 1: 1.0, 2: 0.1}))
    logs += [model.test_on_batch(X[:n], LABELS[:n], WEIGHTS[:n]) for n in (1, 5)]
    predicted = np.concatenate([model.predict_on_batch(X[:n]) for n in (1, 5)])
    return {**result(model), "logs": logs, "predicted": predicted}


# Where things are made
@case
def compiled_after_the_block(scope):
    optimizer = optimizers.AdamW(0.01, weight_decay=0.5)
    keras.utils.set_random_seed(3)
    with scope():
        model = mlp()
    optimizer.exclude_from_weight_decay(var_list=model.weights[:1])
    model.compile(optimizer, SPARSE, metrics=["accuracy"])
    return result(model, model.fit(X, LABELS, **FIT))


@case
def fit_inside_the_block(scope):
    with scope():
        return trained(scope, metrics=["accuracy"])


@case
def base_made_before_and_head_after(scope):
    keras.utils.set_random_seed(3)
    base = keras.Sequential([keras.Input((4,)), layers.Dense(4), Norm()])
    with scope():
        middle = keras.Sequential([keras.Input((4,)), base, layers.Dense(4)])
    model = net(middle)
    model.compile(sgd(momentum=0.9), SPARSE)
    return result(model, model.fit(X, LABELS, **FIT))


@case
def whole_script_inside_the_block(scope):
    with scope():
        data = tf.data.Dataset.from_tensor_slices((X, LABELS)).batch(11)
        normalize, noise = layers.Normalization(), layers.RandomRotation(0.0)
        normalize.adapt(data.map(lambda x, _: x))
        data = data.map(lambda x, y: (ops.reshape(noise(x[:, None, None]), (-1, 4)), y))
        model = built(scope, lambda: net(normalize), lambda: sgd(use_ema=True))
        callbacks = [
            keras.callbacks.SwapEMAWeights(),
            keras.callbacks.EarlyStopping(restore_best_weights=True),
        ]
        history = model.fit(
            data, validation_data=data, callbacks=callbacks, shuffle=False, verbose=0
        )
        return {**result(model, history), "called": model(X)}


def centred_by_ops():
    inputs = keras.Input((4,))
    return keras.Model(inputs, net()(inputs - ops.mean(inputs, axis=0, keepdims=True)))


def stateful():
    inputs = keras.Input(batch_shape=(11, 4))
    return keras.Model(inputs, net(shape=(2,))(layers.GRU(2, stateful=True)(inputs[:, None])))


# Programs in which the examples of a batch affect each other.
fits("centred", build=centred_by_ops)
fits("softmax_over_examples", build=lambda: mlp(layers.Softmax(axis=0)))
fits("penalty_on_the_batch", build=lambda: mlp(Penalty(lambda x: ops.std(x + ops.arange(6.0)))))
fits("state_from_examples", build=lambda: mlp(programs.Tally(ops.max)))
fits("stateful_rnn", build=stateful, data=(X[:22], LABELS[:22]))
fits("dropout", build=lambda: mlp(layers.Dropout(0.4), layers.GaussianNoise(0.3)))
fits("memory_bank", build=programs.Queueing, data=(X, TARGETS), loss=None)
fits(
    "position_table",
    build=lambda: embedded(programs.Positions()),
    data=(TOKENS, TOKENS % 3),
    optimizer=lambda: optimizers.Adam(0.01),
)
fits(
    "fixed_batch_size",
    build=lambda: Custom(lambda model, x, y: mean_error(model, x + tf.ones((11, 4)), y)),
    data=(X[:22], TARGETS[:22]),
    loss=None,
)
fits(
    "size_from_the_trace",
    build=lambda: Custom(lambda model, x, y: ops.sum(errors(model, x, y)) / x.shape[0]),
    data=(X[:22], TARGETS[:22]),
    loss=None,
)
custom("root_of_a_mean", lambda *batch: ops.sqrt(mean_error(*batch)))
custom("sum_plus_constant", lambda *batch: 0.1 * ops.sum(errors(*batch)) + 9)
custom("log_of_the_batch", mean_error, logs=lambda x, _: {"spread": ops.std(x)})
fits(
    "batch_norm_in_a_branch",
    build=lambda: Custom(programs.in_a_branch, hidden=[Norm()]),
    data=(X[:22], TARGETS[:22]),
    loss=None,
)
custom("updates_in_a_loop", mean_error, cls=programs.Accumulating)
custom("mixup", programs.mixed_up)
custom("numpy_function", programs.in_python)
custom("hardest_examples", programs.hardest)
custom("map_over_examples", programs.one_by_one)


@case
def two_batch_sizes(scope):
    def objective(model, free, labelled):
        return mean_error(model, *labelled) - ops.mean(ops.max(model.net(free), axis=1))

    slices = tf.data.Dataset.from_tensor_slices
    data = tf.data.Dataset.zip(slices(X).batch(8), slices((X[:12], TARGETS[:12])).batch(5))
    model = built(scope, lambda: Custom(objective), loss=None)
    return result(model, model.fit(data, epochs=2, shuffle=False, verbose=0))


@case
def class_weight_on_a_distributed_dataset(scope):
    model = built(scope)
    data = model.distribute_strategy.experimental_distribute_dataset(batched(X, LABELS)())
    weights = {0: 1.0, 1: 3.0, 2: 0.5}
    return result(model, model.fit(data, class_weight=weights, shuffle=False, verbose=0))


@case
def variables_from_outside(scope):
    count, scale = tf.Variable(0), tf.Variable(1.0)

    def objective(model, x, y):
        count.assign_add(tf.shape(x)[0])
        return mean_error(model, x * scale.assign(scale * 0.9 + 0.1 * ops.max(x)), y)

    found = trained(scope, (X, TARGETS), build=lambda: Custom(objective), loss=None)
    return found | {"count": count.numpy(), "scale": scale.numpy()}


@case
def unfrozen_later(scope):
    model = built(scope, lambda: mlp(Norm(trainable=False)))
    model.fit(X, LABELS, **FIT)
    model.trainable = True
    model.compile(sgd(), SPARSE)
    return result(model, model.fit(X, LABELS, **FIT))


@case
def saved_and_resumed(scope):
    model = built(scope, lambda: mlp(Norm()), lambda: optimizers.Adam(0.01), metrics=["accuracy"])
    model.fit(X, LABELS, **FIT)
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model.keras")
        with scope():
            model = keras.saving.load_model(f"{folder}/model.keras")
    return result(model, model.fit(X, LABELS, **FIT))


@case
def own_loop(scope):
    keras.utils.set_random_seed(3)
    optimizer, accuracy = optimizers.Adam(0.01), metrics.SparseCategoricalAccuracy()
    with scope():
        model = keras.Sequential([layers.Dense(5), Norm(), layers.Dense(3, "softmax")])
        scale = tf.Variable(1.0)

        def train(x, y):
            with tf.GradientTape() as tape:
                scores = model(x * scale, training=True)
                loss = ops.mean(losses.sparse_categorical_crossentropy(y, scores))
            weights = [scale, *model.trainable_weights]
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            accuracy.update_state(y, scores)
            return loss, scores

        mirrored = tf.distribute.has_strategy()
        step = tfmulti.step(train) if mirrored else train
    data = batched(X, LABELS)()
    results = [step(*piece) for piece in pieces()[1:]]
    results += step.over(data) if mirrored else [step(*batch) for batch in data]
    return {
        "losses": [loss for loss, _ in results],
        "scores": np.concatenate([scores for _, scores in results]),
        "accuracy": accuracy.result(),
        "scale": scale.numpy(),
        "kernel": model.get_weights()[0],
    }
