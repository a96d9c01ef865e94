"""Uses of every op that has a rule, by family. Only those in `GATHERED` need a gather."""

import dataclasses

import keras
import numpy as np
import tensorflow as tf
from tensorflow import raw_ops as raw

from tests.partition.kit import Step, uniform, with_gradients


@dataclasses.dataclass(frozen=True)
class Setup:
    """How the batch lies in the operands."""

    counts: tuple[int, ...] = (3, 2, 2)
    unknown: str = ""
    axis: int = 0
    runs: int = 1
    inner: int = 1
    m: int = 3
    n: int = 4

    def step(self, cases):
        """One step that has all of `cases`, and their gradients."""
        sizes = {"b": sum(self.counts), "i": self.inner, "m": self.m, "n": self.n}
        shapes = ("bimn", "bimn", "mn", "nn")
        inputs = [uniform(axes, seed, **sizes) for seed, axes in enumerate(shapes)]
        variable = tf.Variable(uniform("v2", v=10).array)

        def function(*given):
            operands, results = Operands(self, variable, *given), {}
            for name, case in cases.items():
                with tf.name_scope(name):
                    results[name] = case(operands)
            return results

        return Step(with_gradients(function), inputs, self.counts, self.unknown)


class Operands:
    """`x` and `y` are split on `axis`, and have two more axes, `p` and `q`, of sizes m and n."""

    def __init__(self, setup, variable, x, y, table, square):
        def rows(tensor):
            flat = tf.reshape(tensor, [-1, *sizes(tensor)[2:]])
            return tf.concat([flat * 0.9**run for run in range(setup.runs)], 0)

        self.axis, self.examples, self.table, self.square = setup.axis, x, table, square
        self.variable = variable
        self.p, self.q = (axis for axis in range(3) if axis != setup.axis)
        self.rows, self.more_rows = rows(x), rows(y)  # with the batch first
        order = self.at(0, 1, 2)
        self.x, self.y = (tf.transpose(each, order) for each in (self.rows, self.more_rows))
        self.w = tf.expand_dims(table, setup.axis)
        self.length, self.m, self.n = sizes(self.rows)
        self.ints = tf.cast(self.x * 10, tf.int32)
        self.matrix = tf.reduce_sum(self.rows, 1)
        self.labels = tf.argmax(tf.reduce_sum(self.more_rows, 1), 1, tf.int32)
        planes = tf.stack([self.rows, self.more_rows, self.rows * self.more_rows], -1)
        self.images = tf.concat([planes, planes * 0.7], 1)
        self.images = tf.concat([self.images, self.images * 0.8], 2)
        self.volumes = tf.stack([self.images, self.images * 0.6], 1)

    def at(self, split, p, q):
        """Three things in the order of the axes of `x`."""
        found = [p, q]
        found.insert(self.axis, split)
        return found

    def kernel(self, *shape):
        """Weights of a fixed shape, which get a gradient."""
        fixed = np.random.default_rng(0).normal(0, 0.3, shape).astype("float32")
        return fixed * tf.reduce_mean(self.table)

    @property
    def complex(self):
        return tf.complex(self.rows, self.more_rows)

    @property
    def positive(self):
        """Positive definite matrices."""
        return tf.matmul(self.rows, self.rows, transpose_b=True) + tf.eye(self.m)

    @property
    def text(self):
        return tf.strings.as_string(self.ints)


def sizes(tensor):
    return [tf.shape(tensor)[i] if n is None else n for i, n in enumerate(tensor.shape)]


def each(names, use):
    """`use(op, operands)` for each of these raw ops."""
    return {name: lambda o, name=name: use(_positional(name), o) for name in names.split()}


def _positional(name):
    op = getattr(raw, name)
    keys = list(tf.__internal__.decorator.unwrap(op)[1].__code__.co_varnames)
    return lambda *inputs, **attrs: op(**dict(zip(keys, inputs, strict=False)), **attrs)


def forward(*tensors):
    """For ops that have no gradient."""
    return [tf.stop_gradient(tensor) for tensor in tensors]


UNARY = {
    **each(
        """Abs Acos Asin Asinh Atan Atanh BesselI0 BesselI0e BesselI1 BesselI1e Ceil Cos Cosh
        Digamma Elu Erf Erfc Erfinv Exp Expm1 Floor Inv IsFinite IsInf IsNan LeakyRelu Lgamma Log
        Log1p Ndtri Neg OnesLike Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh
        Softplus Softsign Sqrt Square StopGradient Tan Tanh ZerosLike FakeQuantWithMinMaxArgs""",
        lambda op, o: op(o.x),
    ),
    **each("CheckNumerics CheckNumericsV2", lambda op, o: op(o.x, "finite")),
    **each("Snapshot PreventGradient", lambda op, o: op(*forward(o.x))),
    **each("Invert PopulationCount", lambda op, o: op(o.ints)),
    **each("Angle ComplexAbs Imag Real", lambda op, o: op(tf.math.conj(o.complex))),
    "acosh": lambda o: tf.acosh(o.x + 1),
    "not": lambda o: tf.logical_not(o.x > 0.5),
    "buckets": lambda o: raw.Bucketize(input=o.x, boundaries=[0.3, 0.6]),
    "quantized": lambda o: forward(raw.FakeQuantWithMinMaxVars(inputs=o.x, min=0.0, max=0.7)),
    "bytes": lambda o: tf.bitcast(tf.bitcast(o.ints, tf.uint8), tf.int32),
    "ensured": lambda o: tf.ensure_shape(o.x, o.x.shape),
    "ordered": lambda o: _after(o.y * 2, o.x),
}


def _after(first, then):
    with tf.control_dependencies([first]):
        return tf.identity(then)


BINARY = {
    **each(
        """Add AddV2 Atan2 Div DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual Igamma Igammac
        Less LessEqual Maximum Minimum Mul MulNoNan NotEqual Pow RealDiv SquaredDifference Sub
        Xdivy Xlog1py Xlogy""",
        lambda op, o: op(o.x, o.w),
    ),
    **each("Mod NextAfter ApproximateEqual", lambda op, o: op(*forward(o.x, o.y))),
    **each("EluGrad InvGrad SeluGrad", lambda op, o: op(*forward(o.x, o.y))),
    **each(
        "BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift TruncateDiv TruncateMod",
        lambda op, o: op(o.ints, 3),
    ),
    **each("LogicalAnd LogicalOr", lambda op, o: op(o.x > 0.5, o.w > 0.5)),
    "both": lambda o: tf.add_n([o.x * o.y, o.x, o.w - o.y]),
    "outer": lambda o: o.rows[:, :, :1] * o.more_rows[:, :1],
    "operator": lambda o: o.ints == tf.reduce_max(o.ints, o.q, keepdims=True),
    "betainc": lambda o: tf.math.betainc(*forward(o.x, o.y), o.x),
    "polygamma": lambda o: tf.math.polygamma(1.0, o.x + 1),
    "zeta": lambda o: tf.math.zeta(2.0, o.x + 1),
    "clip": lambda o: raw.ClipByValue(t=forward(o.x)[0], clip_value_min=0.3, clip_value_max=0.6),
    "where": lambda o: tf.where(o.x > 0.5, o.y, o.w),
    "select": lambda o: raw.Select(condition=o.x > 0.5, x=o.x, y=o.y),
    "select_rows": lambda o: raw.Select(condition=o.labels > 0, x=o.rows, y=o.more_rows),
    "bias": lambda o: tf.nn.bias_add(o.rows, o.table[0]),
    "bias_first": lambda o: tf.nn.bias_add(o.rows, o.table[:, 0], "NCHW"),
}

LAST_AXES = {
    **each("Softmax LogSoftmax", lambda op, o: op(o.rows)),
    **each("FFT IFFT FFT2D IFFT2D", lambda op, o: tf.abs(op(o.complex))),
    **each("Cholesky MatrixInverse", lambda op, o: op(o.positive)),
    "determinant": lambda o: forward(tf.linalg.det(o.positive)),
    **each("MatrixSolve MatrixTriangularSolve", lambda op, o: op(o.positive, o.more_rows)),
    **each("LowerBound UpperBound", lambda op, o: op(tf.cumsum(o.matrix, 1), o.matrix * 2)),
    **each("HSVToRGB RGBToHSV", lambda op, o: op(*forward(o.images))),
    **each(
        "AdjustHue AdjustSaturation AdjustContrastv2", lambda op, o: op(*forward(o.images), 0.3)
    ),
    "softmax_inside": lambda o: tf.nn.softmax(o.x, o.p),
    "real_fft": lambda o: tf.signal.irfft(tf.signal.rfft(o.rows, [4]), [4]),
    "real_fft2": lambda o: forward(tf.signal.irfft2d(tf.signal.rfft2d(o.images, [2, 2]), [2, 2])),
    "band": lambda o: tf.linalg.band_part(o.rows, 1, 0),
    "cross": lambda o: tf.linalg.cross(o.images, o.images**2),
    "qr": lambda o: forward(*tf.linalg.qr(o.positive)),
    "svd": lambda o: forward(*tf.linalg.svd(o.positive), tf.linalg.svd(o.rows, compute_uv=False)),
    "eigen": lambda o: forward(*tf.linalg.eigh(o.positive), tf.linalg.eigvalsh(o.positive)),
    "update_slice": lambda o: forward(
        keras.ops.slice_update(o.rows, [0, 0, 1], o.more_rows[..., :1])
    ),
    "log_determinant": lambda o: forward(*tf.linalg.slogdet(o.positive)),
    "in_top": lambda o: tf.math.in_top_k(o.labels, o.matrix, 1),
    "nth": lambda o: raw.NthElement(input=o.rows, n=0),
    "top": lambda o: forward(*tf.math.top_k(o.rows, 1)),
    "entropy": lambda o: tf.nn.softmax_cross_entropy_with_logits(o.more_rows, o.rows),
    "sparse_entropy": lambda o: tf.nn.sparse_softmax_cross_entropy_with_logits(o.labels, o.matrix),
    "diagonal": lambda o: tf.linalg.diag(o.matrix),
    "diagonal_part": lambda o: tf.linalg.diag_part(o.rows),
    "set_diagonal": lambda o: forward(tf.linalg.set_diag(o.positive, o.rows[:, :, 0])),
}


def _einsum(o, equation, *operands):
    return tf.einsum(equation.replace("X", "".join(o.at(*"bmn"))), *operands)


CONTRACTIONS = {
    "dense": lambda o: o.matrix @ o.square,
    "transposed": lambda o: tf.matmul(o.square, o.matrix, transpose_a=True, transpose_b=True),
    "over_the_batch": lambda o: tf.matmul(o.matrix, o.matrix, transpose_a=True),
    "shared": lambda o: tf.matmul(o.rows, o.square),
    "shared_left": lambda o: tf.matmul(o.table, o.rows, adjoint_b=True),
    "heads": lambda o: tf.matmul(o.images, o.images[:, :1], adjoint_b=True),
    "unsure_heads": lambda o: tf.matmul(o.images[:, ::2], o.images[:, 1::2], adjoint_b=True),
    **each("BatchMatMul BatchMatMulV2", lambda op, o: op(o.rows, o.more_rows, adj_x=True)),
    "v3": lambda o: raw.BatchMatMulV3(x=o.rows, y=o.more_rows, Tout=tf.float32, adj_y=True),
    "einsum": lambda o: _einsum(o, "X,nk->kbm", o.x, o.square),
    "einsum_pairs": lambda o: _einsum(o, "X,X->b", o.x, o.y),
    "einsum_sum": lambda o: _einsum(o, "X,bkn->mk", o.x, o.rows),
    "einsum_dots": lambda o: tf.einsum("...n,nk->...k", o.rows, o.square),
    "einsum_trace": lambda o: tf.einsum("bii->b", o.positive),
    "tensordot": lambda o: tf.tensordot(o.rows, o.square, 1),
}


def _moments(o, axes):
    mean, variance = tf.nn.moments(o.x, axes, keepdims=True)
    return (o.x - mean) * tf.math.rsqrt(variance + 0.1), tf.reduce_mean(o.x - mean, axes, True)


REDUCTIONS = {
    **each(
        "Sum Mean Max Min EuclideanNorm",
        lambda op, o: [op(o.x, o.p), op(o.x, [o.axis, o.q - 3], True), op(o.x, o.axis)],
    ),
    **each("All Any", lambda op, o: [op(o.x > 0.3, o.q), op(o.x > 0.3, o.axis)]),
    **each("ArgMax ArgMin Cumsum Cumprod CumulativeLogsumexp", lambda op, o: op(o.x, o.q)),
    "product": lambda o: forward(tf.reduce_prod(o.x, o.q), tf.reduce_prod(o.x + 0.5, o.axis)),
    "product_rows": lambda o: tf.reduce_prod(o.rows, 2),
    "everything": lambda o: [tf.reduce_mean(o.x), tf.reduce_sum(o.ints), tf.reduce_max(o.ints)],
    "infinite": lambda o: tf.reduce_max(tf.where(o.x > 0.7, o.x, -np.inf), o.axis) > 0,
    "batch_norm": lambda o: _moments(o, [o.axis, o.p]),
    "layer_norm": lambda o: _moments(o, [o.q]),
    "variance": lambda o: tf.math.reduce_variance(o.x, o.axis, keepdims=True),
    "reverse": lambda o: tf.reverse(o.x, [o.p]),
    "roll": lambda o: tf.roll(o.x, 1, o.q),
    "sequences": lambda o: tf.reverse_sequence(o.x, o.labels, o.q, o.axis),
}

SHAPES = {
    "flatten": lambda o: tf.reshape(o.x, [-1]),
    "fold": lambda o: tf.reshape(o.rows, [o.length, -1]),
    "unfold": lambda o: tf.reshape(tf.reshape(o.x, [-1]) * 2, tf.shape(o.x)),
    "expand": lambda o: [tf.expand_dims(o.x, axis) for axis in (0, 2, -1)],
    "squeeze": lambda o: tf.squeeze(o.x[None], [0]),
    "squeeze_all": lambda o: tf.squeeze(tf.reduce_sum(o.x, [o.p, o.q], keepdims=True)),
    "transpose": lambda o: tf.transpose(o.x),
    "adjoint": lambda o: tf.math.imag(tf.transpose(o.complex, [1, 0, 2], conjugate=True)),
    "stack": lambda o: [tf.stack([o.x, o.y], axis) for axis in (0, -1)],
    "unstack": lambda o: tf.unstack(tf.stack([o.x, o.y], 1), axis=1),
    "concat": lambda o: tf.concat([o.x, o.y], o.p),
    "concat_batches": lambda o: tf.concat([o.x, o.y, o.x], o.axis),
    "halves": lambda o: tf.split(tf.concat([o.x, o.y], o.q), 2, o.q),
    "two_batches": lambda o: tf.split(tf.concat([o.x, o.y], o.axis), 2, o.axis),
    "uneven": lambda o: tf.split(o.images, [1, -1], 3),
    "uneven_batches": lambda o: tf.split(
        tf.concat([o.x, o.y, o.x], o.axis), tf.stack([o.length, -1]), o.axis
    ),
    "pad": lambda o: tf.pad(o.x, o.at([0, 0], [1, 2], [0, 1])),
    "pad_with": lambda o: tf.pad(o.x, o.at([0, 0], [1, 0], [0, 0]), constant_values=2.0),
    "mirror": lambda o: tf.pad(o.x, o.at([0, 0], [1, 1], [0, 1]), "SYMMETRIC"),
    "tile": lambda o: tf.tile(o.x, o.at(2, 1, 3)),
    "tile_weights": lambda o: tf.tile(o.w, o.at(o.length, 1, 1)) * o.x,
    "repeat": lambda o: tf.repeat(o.x, 2, o.axis),
    "broadcast": lambda o: tf.broadcast_to(o.x, [2, *sizes(o.x)]),
    "broadcast_weights": lambda o: tf.broadcast_to(o.w, tf.shape(o.x)) * o.y,
    "fill": lambda o: tf.fill(tf.shape(o.x), o.table[0, 0]) * o.x,
    "one_hot": lambda o: [tf.one_hot(o.ints, 9, axis=axis) for axis in (0, -1)],
    "positions": lambda o: o.matrix * tf.cast(tf.range(o.length), tf.float32)[:, None],
    "sizes": lambda o: [tf.shape(o.x), tf.size(o.x), tf.rank(o.x), tf.shape_n([o.x, o.rows])],
    "nothing": lambda o: tf.transpose(o.labels[:, None][:, :0]),
}


def _twice(o):
    return tf.concat([o.x, o.y], o.axis)


def _second_half(o):
    return tf.slice(_twice(o), o.at(o.length, 0, 0), o.at(o.length, -1, 1))


ALL = slice(None)
INDEXING = {
    "strided": lambda o: o.x[tuple(o.at(ALL, slice(None, None, -1), slice(0, None, 2)))],
    "shrunk": lambda o: o.x[(None, *o.at(ALL, -1, slice(-2, None)))],
    "dots": lambda o: o.rows[..., None, 0],
    "first_batch": lambda o: _twice(o)[tuple(o.at(slice(o.length), ALL, 0))],
    "second_batch": lambda o: _twice(o)[tuple(o.at(slice(o.length, None), 0, ALL))],
    "slice": lambda o: tf.slice(o.x, [0, 0, 0], o.at(-1, 1, o.n)),
    "slice_batch": lambda o: forward(_second_half(o)),
    "embedding": lambda o: tf.gather(o.kernel(10, 2), o.ints),
    "variable": lambda o: [o.variable.sparse_read(o.ints), o.variable.gather_nd(o.ints[..., None])],
    "columns": lambda o: tf.gather(o.kernel(2, 10), o.ints, axis=1),
    "picked": lambda o: tf.gather(o.x, [0, 0], axis=o.q),
    "own": lambda o: forward(tf.gather(o.rows, o.labels[:, None], axis=2, batch_dims=1)),
    "gather_nd": lambda o: tf.gather_nd(o.kernel(10, 10, 2), tf.stack([o.ints, 9 - o.ints], -1)),
    "gather_nd_slices": lambda o: tf.gather_nd(o.x[None], [[0], [0]]),
    "scatter_nd": lambda o: tf.scatter_nd(o.ints[..., None], o.y, [10]),
    **each(
        "TensorScatterAdd TensorScatterSub TensorScatterUpdate",
        lambda op, o: op(*forward(tf.stack([o.x, o.y]), [[1]], o.x[None] * 2)),
    ),
    "scatter_slices": lambda o: tf.scatter_nd([[2]], o.x[None], [3, *sizes(o.x)]),
    "segments": lambda o: tf.math.unsorted_segment_sum(o.y, o.ints, 10),
    "segment_slices": lambda o: tf.math.unsorted_segment_sum(o.x[None], [1], 2),
    "bincount": lambda o: raw.Bincount(arr=o.ints, size=10, weights=forward(o.y)[0]),
    "dense_bincount": lambda o: [
        raw.DenseBincount(input=each, size=4, weights=tf.zeros([0], tf.int32))
        for each in (o.labels, tf.stack([o.labels, o.labels // 2], 1))
    ],
}

ONES, WINDOW = [1, 1, 1, 1], [1, 2, 2, 1]


def _second_order(pool, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        squares = pool(x) ** 2
    return tape.gradient(squares, x)


def _transforms(o):
    shifts = forward(o.matrix[:, :1])[0] * [0, 0, 1, 0, 0, 0.5, 0, 0]
    return shifts + np.array([1, 0, 0, 0, 1, 0, 0, 0], "float32")


IMAGES = {
    "conv": lambda o: tf.nn.conv2d(o.images, o.kernel(2, 2, 3, 2), 2, "SAME"),
    "conv_any": lambda o: raw.Conv(
        input=forward(o.images)[0],
        filter=forward(o.kernel(2, 2, 3, 2))[0],
        strides=ONES,
        padding="SAME",
    ),
    "conv3": lambda o: tf.nn.conv3d(o.volumes, o.kernel(2, 2, 2, 3, 2), [1] * 5, "VALID"),
    "transposed": lambda o: tf.nn.conv2d_transpose(
        o.images, o.kernel(2, 2, 2, 3), [o.length, 4 * o.m, 4 * o.n, 2], 2
    ),
    "dilated": lambda o: tf.nn.atrous_conv2d(o.images, o.kernel(2, 2, 3, 2), 2, "SAME"),
    "depthwise": lambda o: tf.nn.depthwise_conv2d(o.images, o.kernel(2, 2, 3, 2), ONES, "SAME"),
    "morphology": lambda o: raw.Dilation2D(
        input=o.images, filter=o.kernel(2, 2, 3), strides=ONES, rates=ONES, padding="SAME"
    ),
    **each("AvgPool MaxPoolV2", lambda op, o: op(o.images, WINDOW, WINDOW, "SAME")),
    "pool": lambda o: _second_order(lambda x: tf.nn.max_pool2d(x, 2, 2, "SAME"), o.images),
    "pool3": lambda o: _second_order(lambda x: tf.nn.max_pool3d(x, 2, 2, "SAME"), o.volumes),
    "pool_places": lambda o: forward(*tf.nn.max_pool_with_argmax(o.images, 2, 2, "SAME")),
    "average3": lambda o: tf.nn.avg_pool3d(o.volumes, 2, 2, "SAME"),
    "blocks": lambda o: tf.nn.depth_to_space(tf.nn.space_to_depth(o.images, 2) ** 2, 2),
    "patches": lambda o: forward(tf.image.extract_patches(o.images, WINDOW, ONES, ONES, "SAME")),
    "cubes": lambda o: forward(tf.extract_volume_patches(o.volumes, [1, *WINDOW], [1] * 5, "SAME")),
    **each(
        "ResizeBicubic ResizeBilinear ResizeNearestNeighbor", lambda op, o: op(o.images, [3, 5])
    ),
    "area": lambda o: raw.ResizeArea(images=forward(o.images)[0], size=[3, 2]),
    "lanczos": lambda o: tf.image.resize(o.images, [3, 5], "lanczos3"),
    "crops": lambda o: tf.image.crop_and_resize(
        np.arange(18, dtype="float32").reshape(2, 3, 3, 1),
        *forward(tf.tile(tf.sigmoid(o.images[:, 0, 0, :2]), [1, 2])),
        tf.cast(o.images[:, 0, 0, 2] > 1, tf.int32),
        (2, 2),
    ),
    "lrn": lambda o: tf.nn.lrn(o.images, 1),
    **each(
        "ExtractGlimpse ExtractGlimpseV2",
        lambda op, o: op(
            *(*forward(o.images), [1, 1], *forward(o.images[:, 0, 0, :2])),
            **{"uniform_noise": False, "noise": "zero"},
        ),
    ),
    "warp": lambda o: raw.ImageProjectiveTransformV3(
        images=o.images,
        transforms=_transforms(o),
        output_shape=tf.shape(o.images)[1:3],
        fill_value=0.0,
        interpolation="BILINEAR",
    ),
    **each(
        "ImageProjectiveTransformV2",
        lambda op, o: op(*forward(o.images), [[1.0, 0, 1, 0, 1, 0, 0, 0]], [2, 2], "NEAREST"),
    ),
}


def _array(o, **options):
    return tf.TensorArray(tf.float32, 3, **options).write(0, o.x).write(2, o.y)


def _popped(o):
    pushed = raw.EmptyTensorList(element_shape=-1, max_num_elements=-1, element_dtype=tf.float32)
    for tensor in (o.x, o.y):
        pushed = raw.TensorListPushBack(input_handle=pushed, tensor=tensor)
    return raw.TensorListPopBack(input_handle=pushed, element_shape=-1, element_dtype=tf.float32)[1]


def _optional(o):
    held = tf.experimental.Optional.from_value(o.x)
    return held.has_value(), held.get_value()


def _recurrent(o):
    def cell(state, step):
        return tf.tanh(state @ o.square + step)

    return tf.scan(cell, tf.transpose(o.rows, [1, 0, 2]), tf.zeros_like(o.matrix))


LISTS = {
    "stack": lambda o: _array(o).stack(),
    "read": lambda o: _array(o).read(2),
    "unwritten": lambda o: _array(o, element_shape=o.x.shape).read(1),
    "gather": lambda o: _array(o).gather([2, 0]),
    "grown": lambda o: _array(o, dynamic_size=True).write(3, o.x).stack(),
    "size": lambda o: _array(o, dynamic_size=True).size(),
    "unstack": lambda o: tf.TensorArray(tf.float32, 2).unstack(tf.stack([o.x, o.y])).read(1),
    "scatter": lambda o: _array(o).scatter([1], o.x[None] * 2).stack(),
    "pop": _popped,
    "optional": _optional,
    "scan": _recurrent,
    "cond": lambda o: tf.cond(o.table[0, 0] > 0, lambda: tf.tanh(o.x * o.w), lambda: o.y),
}


def _looked_up(o):
    with tf.init_scope():
        pairs = tf.lookup.KeyValueTensorInitializer(["1", "5"], [10, 50])
        _looked_up.table = tf.lookup.StaticHashTable(pairs, -1)  # must outlive the trace
    return _looked_up.table.lookup(o.text)


STRINGS = {
    **each("StringLength StringLower StringStrip StringUpper", lambda op, o: op(o.text)),
    **each("StringToHashBucket StringToHashBucketFast", lambda op, o: op(o.text, 7)),
    **each("RegexFullMatch StaticRegexFullMatch", lambda op, o: op(o.text, "[1-4]")),
    **each("RegexReplace StaticRegexReplace", lambda op, o: op(o.text, "[1-4]", "low")),
    "strong": lambda o: tf.strings.to_hash_bucket_strong(o.text, 7, [1, 2]),
    "base64": lambda o: tf.io.decode_base64(tf.io.encode_base64(o.text)),
    "number": lambda o: tf.strings.to_number(tf.strings.join([o.text, "5"], "."), tf.float32),
    "substr": lambda o: tf.strings.substr(o.text + "x", 0, 1),
    "script": lambda o: tf.strings.unicode_script(o.ints * 200),
    "transcode": lambda o: tf.strings.unicode_transcode(o.text, "UTF-8", "UTF-16-BE"),
    "join": lambda o: tf.strings.reduce_join(o.text, o.q),
    "lookup": _looked_up,
}


def _sparse(o):
    """One entry for each row. It is made whole, as a sparse input comes."""
    rows = tf.range(tf.cast(o.length, tf.int64))
    shape = tf.cast(tf.stack([o.length, 3]), tf.int64)
    return tf.SparseTensor(tf.stack([rows, rows % 3], 1), tf.cast(rows, tf.float32), shape)


def _sparse_product(o):
    return tf.sparse.sparse_dense_matmul(_sparse(o), o.kernel(3, 1))


def _ragged(o):
    splits = tf.range(o.length + 1) // 2
    values = tf.cast(tf.range(splits[-1]), tf.float32)
    return tf.RaggedTensor.from_row_splits(values, splits, validate=False)


def _counts(o):
    ids = tf.cast(_ragged(o), tf.int32).with_row_splits_dtype(tf.int64) % 3
    return tf.math.bincount(ids, minlength=3, maxlength=3, dtype=tf.float32, axis=-1)


DENSIFYING = {
    "sparse": lambda o: tf.sparse.to_dense(_sparse(o)) * o.matrix[:, :1],
    "product": lambda o: forward(_sparse_product(o))[0] * o.matrix,
    "counts": lambda o: _counts(o) * o.matrix[:, :1],
    "ragged": lambda o: _ragged(o).to_tensor() * o.matrix[:, :1],
}

# These work along the batch, or have no rule, so they or their gradients run whole.
GATHERED = {
    **each("Cumsum ArgMax", lambda op, o: op(o.x, o.axis)),
    "softmax": lambda o: tf.nn.softmax(o.x, o.axis),
    "reverse": lambda o: tf.reverse(o.x, [o.axis]),
    "sort": lambda o: tf.sort(o.x, o.axis),
    "pairs": lambda o: tf.matmul(o.matrix, o.matrix, transpose_b=True),
    "pad": lambda o: tf.pad(o.x, o.at([o.length, 1], [1, 0], [0, 0])),
    "cut": lambda o: tf.split(o.x, [1, -1], o.axis),
    "shifted": lambda o: o.rows[1:] - o.more_rows[:-1],
    "second_half": _second_half,
    "shuffled": lambda o: tf.gather(o.rows, tf.argsort(o.matrix[:, 0])) * o.more_rows,
    "chosen": lambda o: tf.boolean_mask(o.rows, o.labels > 0),
    "unique": lambda o: tf.unique(o.labels),
    "rounded_mean": lambda o: tf.reduce_mean(o.ints, o.axis),
    "unlike": lambda o: o.labels == tf.range(31),
    "determinant": lambda o: tf.linalg.det(o.positive),
    "sparse_product": _sparse_product,
    "words": lambda o: tf.strings.split(tf.strings.reduce_join(o.text, o.q, separator=" ")),
}

FAMILIES = {
    "unary": UNARY,
    "binary": BINARY,
    "last_axes": LAST_AXES,
    "contractions": CONTRACTIONS,
    "reductions": REDUCTIONS,
    "shapes": SHAPES,
    "indexing": INDEXING,
    "images": IMAGES,
    "lists": LISTS,
    "strings": STRINGS,
    "densifying": DENSIFYING,
}
