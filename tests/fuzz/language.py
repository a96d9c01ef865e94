"""The lines that a random program is made of, as Python source, and the names that they use.

A program takes `x`, `y` and `z`, of ranks 3, 2 and 1. It has the weights `w0` and `w1`, the
scalar `s0`, the matrix `s1` and the generator `rng`. A line that fails on one device is dropped.
"""

import dataclasses
import random

import tensorflow as tf

F = tf.float64


def n(tensor, axis):
    return tf.shape(tensor)[axis]


def ramp(tensor):
    """Numbers that differ by position, so that a wrong order shows."""
    return tf.reshape(tf.cos(tf.cast(tf.range(tf.size(tensor)), F)), tf.shape(tensor))


def ids(tensor, size):
    return tf.cast(tf.floor(tf.abs(tensor) * 7.3 + 0.123), tf.int32) % size


def then(effect, tensor):
    return tensor


def _open(tensor):
    return tf.TensorShape([None] * len(tensor.shape))


def loop(count, body, state, total):
    def advance(i, *carried):
        return i + 1, *body(tf.cast(i, F), *carried)

    shapes = [tf.TensorShape([]), _open(state), tf.TensorShape([])]
    _, state, total = tf.while_loop(lambda i, *_: i < count, advance, [0, state, total], shapes)
    return state + total


def until(test, body, state):
    """A loop that the data end."""
    return tf.while_loop(
        lambda i, h: (i < 4) & ~test(h),
        lambda i, h: (i + 1, body(h)),
        [0, state],
        [tf.TensorShape([]), _open(state)],
    )[1]


def over_rows(tensor, body):
    """A loop over a dataset, whose functions the partitioner cannot see into."""
    rows = tf.data.Dataset.from_tensor_slices(tf.stop_gradient(tensor)).batch(2)
    return tf.stop_gradient(rows.reduce(tf.zeros((), F), lambda t, h: t + tf.reduce_mean(body(h))))


def listed(tensor, length, *places):
    made = tf.TensorArray(F, length, element_shape=tensor.shape)
    for place in places:
        made = made.write(place, tensor * (place + 1))
    return made


def dense(tensor):
    """A product with a matrix that fits the last axis."""
    return tf.matmul(tensor, ramp(tf.zeros([n(tensor, -1), 3], F)))


@tf.custom_gradient
def mixing_gradient(tensor):
    return tf.sin(tensor), lambda g: g - tf.reduce_mean(g, 0, keepdims=True) * tensor


_HELPERS = (n, ramp, ids, then, loop, until, over_rows, listed, dense)
NAMES = {"tf": tf, "F": F, "mixing_gradient": mixing_gradient, **{f.__name__: f for f in _HELPERS}}


@dataclasses.dataclass
class Line:
    """Writes one expression of `a` and perhaps `b`, whose ranks are given."""

    draw: random.Random
    a: str
    b: str
    rank: int
    other_rank: int

    def source(self):
        families = (self.arithmetic, self.reductions, self.products, self.shapes, self.indexing)
        families += (self.state, self.control_flow)
        return self.draw.choice([line for family in families for line in family()])

    def pick(self, *choices):
        return self.draw.choice(choices)

    def word(self, choices):
        return self.pick(*choices.split())

    def flag(self):
        return self.pick(True, False)

    def axis(self, rank=None):
        rank = self.rank if rank is None else rank
        return self.draw.randrange(-rank, rank) if rank else 0

    def axes(self):
        chosen = self.draw.sample(range(self.rank), self.draw.randint(min(self.rank, 1), self.rank))
        return [axis - self.rank * self.flag() for axis in chosen]

    def each_axis(self, make):
        return ", ".join(str(make()) for _ in range(self.rank))

    def few(self):
        return self.pick("1", "1", "2", "n(x, 0)")

    def same_shape(self, h, depth=2):
        """Something shaped like `h`, which may read and write variables."""
        if not depth:
            return h
        e, axes = self.same_shape(h, depth - 1), self.axes()
        return self.pick(
            f"tf.tanh({e})",
            f"({e} * tf.reduce_mean({self.b}))",
            f"({e} * s0)",
            f"({e} * {self.a})",
            f"({e} - tf.reduce_mean({h}, {axes}, keepdims=True))",
            f"({e} + tf.reduce_max({h}, {axes}, keepdims=True))",
            f"tf.reverse({e}, {axes})",
            f"tf.zeros_like({e})",
            f"then(s0.assign(tf.tanh(s0 + tf.reduce_mean({h}))), {e} + s0)",
            f"then(s1.assign_add(tf.fill(s1.shape, tf.reduce_mean({h}))), {e})",
            f"({e} + tf.reduce_sum(tf.sin(s1)))",
            f"({e} * tf.reduce_mean(tf.square(w0)))",
            f"({e} + tf.reduce_mean(tf.gather(w1, ids({h}, w1.shape[0]))))",
            f"tf.cond(tf.reduce_sum({h}) > 0.37, lambda: {e}, lambda: tf.cos({h}))",
        )

    def arithmetic(self):
        a, b, word = self.a, self.b, self.word
        return [
            f"{a} {word('+ - *')} {b}",
            f"{b} {word('+ - *')} {a}",
            f"tf.add_n([{a}, {b}, {a}])",
            f"tf.{word('maximum math.squared_difference')}({a}, {b} + 0.01)",
            f"tf.where({b} > 0.137, {a}, {self.pick(b, 's0', '-' + a)})",
            f"tf.compat.v1.where({b} > 0.137, {a}, tf.sin({a}))",
            f"tf.nn.bias_add({a}, {b}, '{word('N...C NC...')}')",
            f"tf.fill(tf.shape({a}), tf.reduce_sum({b}))",
            f"{a} / tf.cast(tf.size({b}) + n({a}, {self.axis()}), F)",
            f"{a} * (2 if {b}.shape[{self.axis(self.other_rank)}] == {word('3 4 6')} else 1)",
            f"mixing_gradient({a})",
            f"tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax({b}), {a})",
        ]

    def reductions(self):
        a, axes, axis, flag, word = self.a, self.axes(), self.axis(), self.flag, self.word
        return [
            f"tf.reduce_{word('sum mean max min logsumexp')}({a}, {axes}, {flag()})",
            f"tf.reduce_{word('sum mean')}({a}, {axes}, {flag()})",
            f"tf.reduce_prod(1 + 0.1 * tf.sin({a}), {axes}, {flag()})",
            f"tf.math.reduce_{word('variance euclidean_norm')}({a} + ramp({a}), {axes}, {flag()})",
            f"tf.add(*tf.nn.moments({a}, {axes}, keepdims={flag()}))",
            f"tf.cast(tf.reduce_{word('any all')}({a} > 0.137, {axes}), F)",
            f"tf.cast(tf.math.reduce_{word('sum max mean euclidean_norm')}"
            f"(ids({a}, 5) - 3, {axes}), F)",
            f"tf.cast(tf.minimum(tf.reduce_min(tf.cast(tf.where({a} > 1.5), tf.int32)), 9), F)",
            f"tf.cast(tf.{word('argmax argmin')}(ids({a}, 3), {axis}), F)",
            f"tf.cumsum({a}, {axis}, {flag()}, {flag()})",
            f"tf.nn.{word('softmax log_softmax l2_normalize')}({a} + 0.1, {axis})",
            f"tf.sort({a} + 1e-3 * ramp({a}), {axis})",
        ]

    def products(self):
        a, b, flag, draw = self.a, self.b, self.flag, self.draw

        def einsum():
            left, right = ("".join(draw.sample("ijkl", r)) for r in (self.rank, self.other_rank))
            letters = sorted({*left, *right})
            result = "".join(draw.sample(letters, draw.randint(0, min(3, len(letters)))))
            return f"tf.einsum('{left},{right}->{result}', {a}, {b})"

        return [
            einsum(),
            einsum(),
            f"tf.einsum('{self.word('ii->i ...ii->...i iij->j')}', {a})",
            f"tf.matmul({a}, {b}, {flag()}, {flag()})",
            f"tf.matmul({a}, {self.word('w0 w1')}, transpose_b={flag()})",
            f"dense({a})",
            f"dense(tf.tanh({self.pick(*self.along_the_batch())}))",
            f"dense(tf.tanh({self.pick(*self.along_the_batch())}))",
            f"tf.tensordot({a}, {b}, [[{self.axis()}], [{self.axis(self.other_rank)}]])",
            f"tf.nn.conv1d({a}, {b}, {self.word('1 2')}, 'SAME')",
            f"tf.nn.conv1d({a}, tf.transpose({a}, [0, 2, 1])[:2], 1, 'SAME', dilations=2)",
            f"tf.linalg.{self.word('diag diag_part trace')}({a})",
            f"tf.linalg.band_part({a}, {self.word('0 1')}, -1)",
            f"tf.linalg.set_diag({a}, {b})",
        ]

    def along_the_batch(self):
        """Tensors whose first axis is no longer the batch."""
        a, b = self.a, self.b
        return [
            f"{a}[1:]",
            f"tf.concat([{a}, {b}[1:]], 0)",
            f"tf.split({a}, 2)[1]",
            f"tf.boolean_mask({a}, {b} > {self.word('-0.437 0.637')})",
            f"tf.math.unsorted_segment_sum({a}, ids({b}, 5), 5)",
        ]

    def shapes(self):
        a, b, rank, axis, word = self.a, self.b, self.rank, self.axis(), self.word
        margins = self.each_axis(lambda: self.pick([0, 0], [0, 0], [1, 0], [0, 1]))
        return [
            *(f"tf.transpose({a}, {self.draw.sample(range(rank), rank)})" for _ in range(2)),
            *(f"tf.reshape({a}, [{', '.join(self.new_shape())}])" for _ in range(3)),
            f"tf.concat([{a}, {self.pick(a, b, b)}], {axis})",
            f"tf.concat([{b}, {a}, {b}], {axis})",
            f"tf.stack([{a}, {b}], {self.axis(rank + 1)})",
            f"tf.split({a}, 2, {axis})[{word('0 1')}]",
            f"tf.split({a}, [{self.few()}, -1], {axis})[{word('0 1')}]",
            f"tf.expand_dims({a}, {self.axis(rank + 1)})",
            f"tf.squeeze({a}, {axis})",
            f"tf.tile({a}, [{self.each_axis(self.few)}])",
            f"tf.repeat({a}, 2, {axis})",
            f"tf.broadcast_to({a}, tf.shape({b}))",
            f"tf.pad({a}, [{margins}], '{word('CONSTANT SYMMETRIC')}')",
            f"tf.roll({a}, {self.pick('1', '-2', 'n(x, 0)')}, {axis})",
            f"tf.reverse_sequence({a}, ids({b}, n({a}, {axis})), {axis % max(rank, 1)}, "
            f"{self.axis() % max(rank, 1)})",
        ]

    def new_shape(self):
        sizes = [f"n({self.a}, {axis})" for axis in range(self.rank)]
        if self.flag():
            self.draw.shuffle(sizes)
        if self.rank > 1 and self.flag():
            at = self.draw.randrange(self.rank - 1)
            sizes[at : at + 2] = [f"{sizes[at]} * {sizes[at + 1]}"]
        if sizes and self.flag():
            sizes[self.draw.randrange(len(sizes))] = "-1"
        others = ("n(x, 0), -1", "-1, n(x, 0)", "2, -1", "-1, 2", "-1, n(x, 0), n(x, 2)")
        return sizes if self.draw.random() < 0.65 else [self.pick(*others)]

    def index(self):
        a, b = self.a, self.b
        fixed = (":", ":", ":", "None", "0", "-1", "1:", ":-1", "::-1", "::2", ":2", "-2:", ":100")
        sized = (f":n({b}, 0)", f"n({b}, 0):", f":n({a}, 0) // 2", f"-n({b}, -1):", ":n(x, 0)")
        static = ("n(x, 0):", ":x.shape[0]", ":x.shape[1]")
        count = self.draw.randint(1, max(self.rank, 1))
        return ", ".join(self.pick(*fixed, *sized, *static) for _ in range(count))

    def indexing(self):
        a, b, axis, pick, word = self.a, self.b, self.axis(), self.pick, self.word
        begins = self.each_axis(lambda: pick("0", "0", "1", "n(x, 0)"))
        lengths = self.each_axis(lambda: pick("-1", self.few()))
        rows = pick("3", "n(x, 0) + 3")
        return [
            f"{a}[{self.index()}]",
            f"{a}[{pick('', '..., ')}{self.index()}]",
            f"tf.slice({a}, [{begins}], [{lengths}])",
            f"tf.gather({a}, ids({b}, n({a}, {axis})), axis={axis}, batch_dims={word('0 0 1')})",
            f"tf.gather({word('w0 w1 s1')}, ids({a}, 3), axis={word('0 0 1')})",
            f"tf.gather_nd({a}, ids({b}, n({a}, 1))[..., None], batch_dims=1)",
            f"tf.gather_nd({pick(a, 'w1')}, ids({b}, 2)[..., None])",
            f"tf.scatter_nd(ids({b}, 3)[..., None], {a}, "
            f"tf.concat([[{rows}], tf.shape({a})[{self.other_rank}:]], 0))",
            f"tf.tensor_scatter_nd_add({b}, "
            f"ids(tf.reshape({a}, [n({a}, 0), -1])[:, :1], n({b}, 0)), {a})",
            f"tf.math.unsorted_segment_{word('sum sum mean')}({a}, ids({b}, 3) - {word('0 1')}, "
            f"{pick('3', 'w1.shape[0]', 'tf.maximum(n(x, 0), 3)')})",
            f"tf.one_hot(ids({a}, 4) - 1, {pick('3', 'n(x, 0)')}, "
            f"axis={self.draw.randint(-1, self.rank)}, dtype=F)",
            f"tf.math.bincount(ids({a}, 3), tf.stop_gradient({a}), 3, 3, axis={word('None -1')})",
            f"tf.boolean_mask({a}, {b} > -0.437)",
        ]

    def state(self):
        a, b = self.a, self.b
        return [
            self.same_shape(a),
            self.same_shape(a),
            f"{a} * tf.random.stateless_{self.word('uniform normal')}"
            f"(tf.shape({a}), [1, ids(s0, 9)], dtype=F)",
            f"{a} + tf.cast(rng.uniform(tf.shape({a})), F)",
            f"then(s0.assign_add(0.5), {a} * s0)",
            "then(s0.assign_add(0.5), s0 + 0)",
            f"then(s1.assign(tf.tanh(s1 + {a})), s1 * 1)",
            self.pick("s1 * 1", "s0 * 1", "w0 * w0", "tf.sin(w1)"),
            f"then(s1.scatter_{self.word('add sub max')}"
            f"(tf.IndexedSlices({a}, ids({b}, s1.shape[0]))), tf.gather(s1, ids({b}, 3)))",
        ]

    def control_flow(self):
        a, b, pick, same = self.a, self.b, self.pick, self.same_shape
        arms = [f"lambda: {arm}" for arm in (same(a, 1), same(a, 1), a)][: pick(1, 3, 3)]
        passes = pick("2", f"ids(tf.reduce_sum({b}), 3)")
        total = f"{pick('t', 't * s0', '-t')} + tf.reduce_mean(h)"
        done = pick(
            "tf.reduce_all(tf.abs(h) < 0.637)",
            f"tf.reduce_mean({same('h', 1)}) > 0.137",
            "tf.cond(s0 > -0.437, lambda: tf.reduce_max(h) < 0.637, lambda: False)",
        )
        return [
            f"tf.cond(tf.reduce_mean({b}) > 0.037, lambda: {same(a)}, "
            f"lambda: {same(a, pick(0, 1))})",
            f"tf.cond(s0 > 0.437, lambda: {a}, lambda: {b if self.rank == self.other_rank else a})",
            f"tf.cond(tf.reduce_mean({b}) > 0.037, lambda: listed({a}, 3, *{pick((), (1,))}), "
            f"lambda: listed({a}, 2, 0, 1)).stack()",
            f"tf.switch_case(ids(tf.reduce_sum({b}), 3), [{', '.join(arms)}])",
            f"loop({passes}, lambda i, h, t: ({same('h')} + {pick('i', 't')}, {total}), {a}, "
            f"tf.reduce_mean({b}))",
            f"until(lambda h: {done}, lambda h: 0.5 * {same('h', 1)}, {a})",
            f"{a} + over_rows({b}, lambda h: then({pick('s0', 's1')}.assign_add("
            f"tf.zeros_like({pick('s0', 's1')}) + tf.reduce_mean(h)), h * tf.reduce_mean(w1)))",
            f"tf.scan(lambda h, e: tf.tanh(h * s0 + e){pick('', ' - tf.reduce_mean(e)')}, {a}, "
            f"reverse={self.flag()})",
            f"tf.vectorized_map(lambda e: tf.sin(e) * tf.reduce_sum(e), {a})",
            f"tf.function(lambda e: {same('e')}, autograph=False)({a})",
        ]
