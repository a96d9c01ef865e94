"""Models, layers, losses and metrics as users write them for one device."""

import keras
import tensorflow as tf
from keras import layers, ops

from tests.training.kit import mlp


class Penalty(layers.Layer):
    def __init__(self, penalty, **options):
        super().__init__(**options)
        self.penalty = penalty

    def call(self, x):
        self.add_loss(0.02 * self.penalty(x))
        return x


class Lazy(keras.Model):
    """Makes its layers and weights at the first call."""

    def build(self, shape):
        self.stack = [layers.Dense(5), layers.BatchNormalization(), layers.Dense(3, "softmax")]

    def call(self, x, training=False):
        for layer in self.stack:
            x = layer(x, training=training)
        return x


class Custom(keras.Model):
    """Trains on `objective(model, x, y)`, after `edit(gradients)`."""

    def __init__(self, objective, edit=list, logs=lambda x, loss: {}, hidden=()):
        super().__init__()
        self.net = mlp(*hidden)
        self.objective, self.edit, self.logs = objective, edit, logs
        self.tracker = keras.metrics.Mean(name="tracked")

    def train_step(self, data):
        x, y = data[:2]
        with tf.GradientTape() as tape:
            loss = self.objective(self, x, y)
        weights = self.net.trainable_weights
        self.optimizer.apply(self.edit(tape.gradient(loss, weights)), weights)
        self.tracker.update_state(loss)
        return {"tracked": self.tracker.result(), "last": ops.mean(loss), **self.logs(x, loss)}


def errors(model, x, y):
    return ops.sum(ops.square(model.net(x, training=True) - y), axis=1)


def mean_error(model, x, y):
    return ops.mean(errors(model, x, y))


def with_gradient_penalty(model, x, y):
    with tf.GradientTape() as tape:
        tape.watch(x)
        scores = model.net(x, training=True)[:, 0]
    slopes = tape.gradient(scores, x)
    return mean_error(model, x, y) + ops.mean(ops.square(tf.norm(slopes, axis=1) - 1))


def adversarial(model, x, y):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = mean_error(model, x, y)
    return mean_error(model, x + 5 * tape.gradient(loss, x), y)


class Decorated(Custom):
    @tf.function
    def train_step(self, data):
        return super().train_step(data)


class Rooted(Custom):
    def train_step(self, data):
        return {"root": ops.sqrt(super().train_step(data)["tracked"])}


def over_its_running_mean(model, x, y):
    return mean_error(model, x, y) / ops.sqrt(model.tracker.result() + 1)


class Counting(Custom):
    """Logs whole numbers that are all 0 on the first rows."""

    def __init__(self):
        super().__init__(mean_error)
        self.rows = keras.metrics.Sum(name="rows")

    def train_step(self, data):
        self.rows.update_state(data[0].shape[0] or ops.shape(data[0])[0])
        late = self.optimizer.iterations > 2
        return {
            **super().train_step(data),
            "rows": self.rows.result(),
            "steps": self.optimizer.iterations * 2,
            "positive": ops.sum(ops.cast((data[0] > 0) & late, "int32")),
        }


class Tempered(keras.Model):
    """Its loss couples rows, and has a weight of its own to train."""

    def __init__(self):
        super().__init__()
        self.net, self.heat = mlp(), self.add_weight((), "ones")
        heat = self.heat

        class Score(keras.Loss):
            def call(self, y_true, y_pred):
                return contrastive(y_true, y_pred * heat)

        self.score = Score()

    def call(self, x):
        return self.net(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return self.score(y, y_pred)


class Remembering(keras.Model):
    """Leaves a tensor on itself before a batch norm, and reads it afterwards."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = layers.Dense(4), layers.BatchNormalization()
        self.last = layers.Dense(3, "softmax")

    def call(self, x, training=False):
        self.hidden = self.first(x)
        return self.last(self.norm(self.hidden, training=training))

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, y, y_pred, sample_weight) + ops.mean(self.hidden**2)


class Gan(keras.Model):
    """With `draw` unset the noise comes with the batch, so that runs can be compared."""

    def __init__(self, draw=False):
        super().__init__()
        norm, noise = layers.BatchNormalization(), layers.Dropout(0.3 * draw)
        self.maker = keras.Sequential(
            [keras.Input((3,)), layers.Dense(5), norm, layers.LeakyReLU(), layers.Dense(4)]
        )
        self.judge = keras.Sequential(
            [keras.Input((4,)), layers.Dense(5, "tanh"), noise, layers.Dense(1)]
        )
        self.seeds = keras.random.SeedGenerator(1) if draw else None
        self.trackers = [keras.metrics.Mean(name=name) for name in ("judge", "maker")]

    def compile(self, optimizer, loss):
        super().compile()
        self.judge_optimizer, self.maker_optimizer = optimizer, keras.optimizers.SGD(0.05, 0.9)
        self.score = keras.losses.BinaryCrossentropy(from_logits=True)

    def train_step(self, data):
        real, noise = data
        rows = ops.shape(real)[0]
        if self.seeds:
            noise = keras.random.normal((rows, 3), seed=self.seeds)
        both = ops.concatenate([self.maker(noise, training=True), real])
        truth = ops.concatenate([ops.zeros((rows, 1)), ops.ones((rows, 1))])
        with tf.GradientTape() as tape:
            judged = self.score(truth, self.judge(both, training=True))
        weights = self.judge.trainable_weights
        self.judge_optimizer.apply(tape.gradient(judged, weights), weights)
        with tf.GradientTape() as tape:
            made = self.score(ops.ones((rows, 1)), self.judge(self.maker(noise, training=True)))
        weights = self.maker.trainable_weights
        self.maker_optimizer.apply_gradients(zip(tape.gradient(made, weights), weights))  # noqa: B905
        for tracker, loss in zip(self.trackers, (judged, made), strict=True):
            tracker.update_state(loss)
        return {tracker.name: tracker.result() for tracker in self.trackers}


class Vae(keras.Model):
    def __init__(self, draw=False):
        super().__init__()
        self.encoder = keras.Sequential([keras.Input((4,)), layers.Dense(4)])
        self.decoder = keras.Sequential([keras.Input((2,)), layers.Dense(4)])
        self.draw = draw

    def objective(self, x):
        mean, log_variance = ops.split(self.encoder(x), 2, axis=1)
        noise = tf.random.normal(tf.shape(mean)) if self.draw else ops.sin(x[:, :2] * 9)
        error = ops.square(self.decoder(mean + noise * ops.exp(log_variance / 2)) - x)
        divergence = (mean**2 + ops.exp(log_variance) - log_variance - 1) / 2
        return ops.mean(error) + 0.1 * ops.mean(ops.sum(divergence, axis=1))

    def train_step(self, x):
        with tf.GradientTape() as tape:
            loss = self.objective(x)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"elbo": loss}

    def test_step(self, x):
        return {"elbo": self.objective(x)}


class Worst(keras.metrics.Metric):
    """A state that does not add up over parts of a batch."""

    def __init__(self):
        super().__init__(name="worst")
        self.worst = self.add_variable((), "zeros", name="worst")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.worst.assign(ops.maximum(self.worst, ops.max(ops.std(y_pred, axis=0))))

    def result(self):
        return self.worst


def contrastive(y_true, y_pred):
    scores = ops.matmul(y_pred, ops.transpose(y_true))
    return ops.logsumexp(scores, axis=1) - ops.sum(y_pred * y_true, axis=1)


def balanced(y_true, y_pred):
    """Weighs each row by how rare its class is in the batch."""
    rarity = ops.sum(y_true / (ops.mean(y_true, axis=0) + 0.1), axis=1)
    return rarity * keras.losses.categorical_crossentropy(y_true, y_pred)


def masked_mean(y_true, y_pred):
    valid = ops.cast(y_true != 0, "float32")
    return ops.sum(keras.losses.sparse_categorical_crossentropy(y_true, y_pred) * valid) / (
        ops.sum(valid) + 1
    )


class Tally(layers.Layer):
    """Keeps a number of the batch, and shifts its output by it."""

    def __init__(self, value):
        super().__init__()
        self.value, self.tally = value, self.add_weight((), "zeros", trainable=False, name="tally")

    def call(self, x):
        self.tally.assign(self.value(x))
        return x + 0.1 * self.tally


class Positions(layers.Layer):
    """Every device looks up the same entries of a table."""

    def build(self, shape):
        self.table = layers.Embedding(*shape[1:])
        self.table.build()

    def call(self, x):
        return x + self.table(ops.arange(x.shape[1]))


class Queueing(Custom):
    """Keeps outputs in variables that it writes by slice and by index."""

    def __init__(self):
        super().__init__(mean_error)
        self.queue, self.bank = (tf.Variable(tf.zeros((16, 3)), trainable=False) for _ in "qb")

    def train_step(self, data):
        outputs = self.net(data[0])
        count = tf.shape(outputs)[0]
        self.queue[:count].assign(outputs)
        self.bank.scatter_nd_update(tf.range(count)[::-1, None], outputs)
        state = {"queue": tf.norm(self.queue), "bank": tf.reduce_sum(self.bank[0] * [1, 2, 3])}
        return super().train_step(data) | state


class Accumulating(Custom):
    """Takes its gradients and updates inside a loop and a branch over tensors."""

    @tf.function
    def train_step(self, data):
        x, y = data
        total = 0.0
        for turn in tf.range(3):
            if turn != 1:
                total += super().train_step((x * tf.cast(turn + 1, x.dtype), y))["last"]
        return {"total": total}


def in_a_branch(model, x, y):
    return tf.cond(
        tf.reduce_mean(x) > 0, lambda: mean_error(model, x, y), lambda: mean_error(model, -x, y)
    )


def mixed_up(model, x, y):
    order = keras.random.shuffle(tf.range(tf.shape(x)[0]), seed=1)
    x, y = (0.7 * each + 0.3 * tf.gather(each, order) for each in (x, y))
    return mean_error(model, x, y)


def in_python(model, x, y):
    ranks = tf.numpy_function(lambda x: x.argsort(0).astype("float32"), [x], tf.float32)
    return mean_error(model, x + 0.1 * tf.reshape(ranks, tf.shape(x)), y)


def hardest(model, x, y):
    each = errors(model, x, y)
    return ops.mean(tf.boolean_mask(each, each >= ops.mean(each)))


def one_by_one(model, x, y):
    return mean_error(model, tf.map_fn(lambda example: example / tf.norm(example), x), y)
