"""Training loops for one device that know nothing of tfmulti. Each returns what it has learnt."""

import contextlib
import tempfile

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tests.training.kit import LABELS, TOKENS, X, embedded, mlp, sgd

IMAGES = np.random.default_rng(1).uniform(-1, 1, (23, 4, 4, 1)).astype("float32")
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def batches(*columns, size=9, **options):
    """Of 9, 9 and 5 examples."""
    with tf.device("CPU:0"):
        return tf.data.Dataset.from_tensor_slices(columns or (X, LABELS)).batch(size, **options)


def learnt(*models, **others):
    weights = [weight for model in models for weight in model.get_weights()]
    return {f"weight {i}": weight for i, weight in enumerate(weights)} | others


def descend(model, optimizer, x, y):
    with tf.GradientTape() as tape:
        loss = keras.losses.SparseCategoricalCrossentropy()(y, model(x, training=True))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss


def normalized():
    return mlp(layers.BatchNormalization(), layers.Dropout(0.3))


def critic(channels=1):
    first = [keras.Input((4, 4, channels)), layers.Conv2D(3, 2, 2, activation="leaky_relu")]
    return keras.Sequential([*first, layers.Dropout(0.3), layers.Flatten(), layers.Dense(1)])


def judged(logits, label):
    return keras.losses.BinaryCrossentropy(from_logits=True)(tf.zeros_like(logits) + label, logits)


def adam():
    return keras.optimizers.Adam(1e-2, beta_1=0.5, epsilon=1e-3)


@program
def dcgan(function):
    """The noise is for a full batch, also beside the short last one."""
    painter = keras.Sequential(
        [
            keras.Input((5,)),
            layers.Dense(8, use_bias=False),
            layers.BatchNormalization(),
            layers.Reshape((2, 2, 2)),
            layers.Conv2DTranspose(1, 2, 2, activation="tanh"),
        ]
    )
    judge, optimizers = critic(), (adam(), adam())

    @function
    def train_step(images):
        with tf.GradientTape() as one, tf.GradientTape() as other:
            fake = judge(painter(tf.random.normal([9, 5]), training=True), training=True)
            losses = judged(fake, 1), judged(fake, 0) + judged(judge(images, training=True), 1)
        for tape, loss, model, optimizer in zip(
            (one, other), losses, (painter, judge), optimizers, strict=True
        ):
            weights = model.trainable_variables
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    for _ in range(2):
        for (images,) in batches(IMAGES):
            train_step(images)
        shown = painter(tf.ones((2, 5)), training=True)
    return learnt(painter, judge, shown=shown)


@program
def pix2pix(function):
    """It has skip connections, a step number as an argument, and summaries."""
    given = keras.Input((4, 4, 1))
    small = layers.BatchNormalization()(layers.Conv2D(2, 2, 2, use_bias=False)(given))
    large = layers.Dropout(0.5)(layers.Conv2DTranspose(2, 2, 2)(small))
    painter = keras.Model(given, layers.Conv2D(1, 1)(layers.Concatenate()([large, given])))
    judge, optimizers = critic(2), (adam(), adam())

    @function
    def train_step(image, target, step):
        with tf.GradientTape(persistent=True) as tape:
            painted = painter(image, training=True)
            real, fake = (judge(tf.concat([image, t], 3), training=True) for t in (target, painted))
            distance = tf.reduce_mean(tf.abs(target - painted))
            losses = judged(fake, 1) + distance, judged(real, 1) + judged(fake, 0)
        for loss, model, optimizer in zip(losses, (painter, judge), optimizers, strict=True):
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        with writer.as_default():
            tf.summary.write("distance", distance, step=step // 2)

    with tempfile.TemporaryDirectory() as folder:
        writer = tf.summary.create_file_writer(folder)
        for step, (image, target) in batches(IMAGES, -IMAGES).repeat().take(4).enumerate():
            train_step(image, target, step)
        writer.close()
        [file] = tf.io.gfile.glob(f"{folder}/*")
        events = list(tf.compat.v1.train.summary_iterator(file))[1:]
    logged = [[e.step, tf.make_ndarray(e.summary.value[0].tensor)] for e in events]
    return learnt(painter, judge, logged=logged)


@program
def from_scratch(function):
    """It has metrics, a regularizer and a test step."""
    model = mlp(layers.ActivityRegularization(l2=0.01), layers.BatchNormalization())
    optimizer, metric = adam(), keras.metrics.SparseCategoricalAccuracy()
    loss_of, seen = keras.losses.SparseCategoricalCrossentropy(), []

    @function
    def train_step(x, y):
        with tf.GradientTape() as tape:
            predicted = model(x, training=True)
            loss = loss_of(y, predicted) + sum(model.losses)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        metric.update_state(y, predicted)
        return loss

    @function
    def test_step(x, y):
        metric.update_state(y, model(x, training=False))

    for _ in range(2):
        for step in (train_step, test_step):
            seen += [float(step(x, y) or 0) for x, y in batches()]
            seen.append(float(metric.result()))
            metric.reset_state()
        optimizer.learning_rate = 0.02
    return learnt(model, seen=seen)


class Policy(keras.Model):
    """Its weights are made in the first call."""

    def __init__(self):
        super().__init__()
        self.common, self.actor = layers.Dense(5, "tanh"), layers.Dense(3)
        self.critic = layers.Dense(1)

    def call(self, state):
        hidden = self.common(state)
        return self.actor(hidden), self.critic(hidden)


@program
def actor_critic_on_rollouts(function):
    """It has a bare variable, and a target network that another function updates."""
    model, target, optimizer = Policy(), Policy(), adam()
    temperature = tf.Variable(1.0)

    @function
    def update(states, actions, gamma):
        returns = 1 + gamma * target(states)[1][:, 0]
        with tf.GradientTape() as tape:
            logits, values = model(states)
            chosen = tf.gather(tf.nn.log_softmax(logits / temperature), actions, batch_dims=1)
            advantage = returns - values[:, 0]
            scaled = (advantage - tf.reduce_mean(advantage)) / tf.math.reduce_std(advantage)
            loss = tf.reduce_mean(advantage**2 - chosen * tf.stop_gradient(scaled))
        weights = [*model.trainable_weights, temperature]
        optimizer.apply(tape.gradient(loss, weights), weights)

    @function
    def follow():
        for slow, fast in zip(target.weights, model.weights, strict=True):
            slow.assign(0.5 * slow + 0.5 * fast)

    for _ in range(2):
        for states, actions in batches():
            update(states, actions, 0.9)
            follow()
    return learnt(model, target, temperature=temperature.numpy())


@program
def actor_critic_on_episodes(function):
    """The function plays an episode, and is given the model and the optimizer."""
    moves = []

    def move(action):
        moves.append(int(action))
        return X[len(moves) % 23], np.int32(len(moves) % 4 == 0)

    @function
    def train_step(state, model, optimizer, most):
        with tf.GradientTape() as tape:
            terms = tf.TensorArray(tf.float32, 0, dynamic_size=True)
            for t in tf.range(most):
                logits, value = model(state[None])
                action = tf.random.categorical(logits, 1)[0, 0]
                terms = terms.write(
                    t, (value[0, 0] - 1) ** 2 - tf.nn.log_softmax(logits)[0, action]
                )
                state, done = tf.numpy_function(move, [action], [tf.float32, tf.int32])
                state.set_shape([4])
                if tf.cast(done, tf.bool):
                    break
            loss = tf.reduce_sum(terms.stack())
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    model, optimizer = Policy(), adam()
    losses = [train_step(tf.constant(X[i]), model, optimizer, 9) for i in range(3)]
    return learnt(model, losses=losses, moves=moves)


def _orbit(function, data, counts=(2, 3)):
    model, optimizer, mean = normalized(), sgd(momentum=0.9), keras.metrics.Mean()
    train_step = function(lambda x, y: mean.update_state(descend(model, optimizer, x, y)))

    @tf.function
    def loop(iterator, steps):
        for _ in tf.range(steps):
            tf.distribute.get_strategy().run(train_step, next(iterator))

    for steps in counts:
        loop(iter(data), tf.constant(steps))
    return learnt(model, loss=mean.result())


@program
def orbit(function):
    """The last batch has one example."""
    return _orbit(function, batches(size=11).repeat())


@program
def orbit_with_full_batches(function):
    return _orbit(function, batches(drop_remainder=True).repeat())


@program
def next_until_the_end(function):
    """It has no counter or seed, which TensorFlow may or may not advance in a call that fails."""
    model, optimizer, losses = mlp(layers.BatchNormalization()), sgd(), []
    train_step = function(lambda x, y: descend(model, optimizer, x, y))
    take = tf.function(lambda iterator: train_step(*next(iterator)))
    for _ in range(2):
        iterator = iter(batches(size=11))
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while True:
                losses.append(take(iterator))
    return learnt(model, losses=losses)


@program
def epoch_over_an_iterator(function):
    model, optimizer = normalized(), adam()
    train_step = function(lambda x, y: descend(model, optimizer, x, y))

    @tf.function
    def epoch(dataset):
        total = 0.0
        for x, y in iter(dataset):
            total += train_step(x, y)
        return total

    totals = [epoch(batches(size=11)) for _ in range(2)]
    return learnt(model, totals=totals)


@program
def methods(function):
    """The update is a function of its own, which was traced before the one that calls it."""

    class Trainer(tf.Module):
        def __init__(self):
            self.model, self.optimizer = normalized(), sgd(momentum=0.9)

        @function
        def update(self, gradients):
            self.optimizer.apply(gradients, self.model.trainable_weights)

        @function
        def step(self, batch, training=True, *, scale=1.0):
            with tf.GradientTape() as tape:
                loss = scale * tf.reduce_mean(self.model(batch["x"], training=training) ** 2)
            if training:
                self.update(tape.gradient(loss, self.model.trainable_weights))
            return {"loss": loss, "nothing": None}

    trainers, losses = [Trainer(), Trainer()], []
    for trainer in trainers:
        trainer.update([tf.ones(weight.shape) for weight in trainer.model.trainable_weights])
        for scale, training in ((1.0, True), (2.0, True), (1.0, False), (1.0, True)):
            losses.append(trainer.step({"x": X}, training, scale=scale)["loss"])
    return learnt(*(trainer.model for trainer in trainers), losses=losses)


@program
def loss_scaling(function):
    """Until its first update has built it, the optimizer reports a scale that never changes."""
    model = keras.Sequential([keras.Input((4,)), layers.Dense(5, "tanh"), layers.Dense(1)])
    optimizer = keras.optimizers.LossScaleOptimizer(sgd(), 4.0, dynamic_growth_steps=2)

    @function
    def train_step(x):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_mean(model(x) ** 2))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    losses = [train_step(x) for x in (X, X, X, X * np.float32(1e38), X, X)]
    return learnt(model, losses=np.nan_to_num(losses)[[0, 1, 2, 4, 5]])


@program
def signature_and_embedding(function):
    """Sparse gradients, and NumPy arrays of another dtype, with ever new shapes."""
    model = keras.Sequential(
        [keras.Input((None,)), layers.Embedding(8, 4), layers.GRU(3), layers.Softmax()]
    )
    optimizer, counter = adam(), tf.Variable(0, dtype=tf.int64)
    specs = [tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None], tf.int32)]

    @function(input_signature=specs)
    def train_step(x, y):
        counter.assign_add(1)
        return descend(model, optimizer, x, y)

    losses = [train_step(TOKENS[:n, : n % 3 + 2], LABELS[:n]) for n in (9, 7, 1, 5)]
    return learnt(model, losses=losses, counter=counter.numpy())


@program
def variables_as_arguments(function):
    """Two variables of one shape take turns."""
    model, optimizer = embedded(layers.GlobalAveragePooling1D()), sgd()
    sums = [tf.Variable(tf.zeros(3)), tf.Variable(tf.ones(3))]
    kept = [keras.Variable(np.zeros(3, "float32")), keras.Variable(np.ones(3, "float32"))]

    @function
    def train_step(x, y, total, other):
        total.assign_add(tf.reduce_sum(model(x) * total + other, 0) / 23)
        other.assign(total)
        descend(model, optimizer, x, y)

    for turn in (0, 1, 0):
        train_step(TOKENS, LABELS, sums[turn], kept[turn].value)
    return learnt(model, sums=[each.numpy() for each in (*sums, *kept)])


@program
def python_side_effects(function):
    """Python runs as often as TensorFlow traces, and draws as many numbers."""
    model, optimizer, traced, printed = Policy(), sgd(momentum=0.5), [], []

    @function
    def train_step(x, rate):
        traced.append(np.random.rand())
        with tf.GradientTape() as tape:
            loss = rate * traced[-1] * sum(tf.reduce_mean(each**2) for each in model(x))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        tf.py_function(lambda value: printed.append(float(value)), [loss], [])

    for rate in (1, 1, 2):
        for x, _ in batches():
            train_step(x, rate)
    count = train_step.experimental_get_tracing_count()
    return learnt(model, traced=traced, printed=printed, count=count)
