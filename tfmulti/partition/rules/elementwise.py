"""Ops that treat each element, or each vector or matrix of the last axes, by itself."""

import tensorflow as tf

from tfmulti.partition.layouts import PARTIAL, REPLICATED, NoRuleError, Site, Split
from tfmulti.partition.nodes import Tensor
from tfmulti.partition.rules import classes, lists
from tfmulti.partition.rules.base import Axes, Local, Rule, rule, trailing

ELEMENTWISE = """
    Abs Acos Acosh Add AddN AddV2 Angle ApproximateEqual Asin Asinh Atan Atan2 Atanh BesselI0
    BesselI0e BesselI1 BesselI1e Betainc BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast Ceil
    CheckNumerics CheckNumericsV2 ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Div DivNoNan
    Elu EluGrad Equal Erf Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs
    FakeQuantWithMinMaxArgsGradient FakeQuantWithMinMaxVars Floor FloorDiv FloorMod Greater
    GreaterEqual Identity Igamma IgammaGradA Igammac Imag Inv InvGrad Invert IsFinite IsInf IsNan
    LeakyRelu LeakyReluGrad LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot
    LogicalOr Maximum Minimum Mod Mul MulNoNan Ndtri Neg NextAfter NotEqual OnesLike Polygamma
    PopulationCount Pow PreventGradient Real RealDiv Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad
    ReluGrad RightShift Rint Round Rsqrt RsqrtGrad SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sign
    Sin Sinh Snapshot Softplus SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Square
    SquaredDifference StopGradient Sub Tan Tanh TanhGrad TruncateDiv TruncateMod Xdivy Xlog1py Xlogy
    ZerosLike Zeta
"""

# How many last axes of each input, and of each output, belong together. None is a whole input.
_LAST_AXES: dict[str, tuple[list[int | None], list[int]]] = {
    **{name: ([1], [1]) for name in ("Softmax", "LogSoftmax", "HSVToRGB", "RGBToHSV")},
    **{f"{name}{n}": ([r], [r]) for name in ("FFT", "IFFT") for r, n in ((1, ""), (2, "2D"))},
    **{f"{name}{n}": ([r], [r]) for name in ("RFFT", "IRFFT") for r, n in ((1, ""), (2, "2D"))},
    **{name: ([1], [1]) for name in ("AdjustHue", "AdjustSaturation")},
    **{name: ([2], [2]) for name in ("Cholesky", "MatrixBandPart", "MatrixInverse")},
    **{name: ([2, 2], [2]) for name in ("MatrixSolve", "MatrixTriangularSolve")},
    **{name: ([1, 1], [1]) for name in ("LowerBound", "UpperBound", "Cross")},
    "AdjustContrastv2": ([3], [3]),
    "InTopKV2": ([1, 0], [0]),
    "LogMatrixDeterminant": ([2], [0, 0]),
    "MatrixDeterminant": ([2], [0]),
    "NthElement": ([1], [0]),
    "SoftmaxCrossEntropyWithLogits": ([1, 1], [0, 1]),
    "SparseSoftmaxCrossEntropyWithLogits": ([1, 0], [0, 1]),
    "TopKV2": ([1], [1, 1]),
}
# These give their last axes another length.
_RESIZING = ("RFFT", "IRFFT", "TopK", "LowerBound", "UpperBound", "MatrixSolve", "MatrixTri")


@rule(ELEMENTWISE)
def elementwise(site: Site) -> Rule:
    if site.op.dtypes[0] == tf.variant:
        return lists.elementwise(site)
    if site.op.attr("incompatible_shape_error") is False:  # then it may answer with one boolean
        pairs = zip(reversed(site.shape(0)), reversed(site.shape(1)), strict=False)
        if any(a != b and 1 not in (a, b) for a, b in pairs):
            raise NoRuleError
    inputs = {index: trailing(site.rank(index)) for index in range(len(site.inputs))}
    return Axes(site, inputs, [max(inputs.values(), key=len)], broadcasts=True)


@rule(" ".join(_LAST_AXES))
def last_axes(site: Site) -> Rule:
    takes, gives = _LAST_AXES[site.op.type]
    leading = {i: site.rank(i) - count for i, count in enumerate(takes) if count is not None}
    if min(leading.values()) < 0:
        raise NoRuleError
    keeps = not site.op.type.startswith(_RESIZING)

    def last(count: int) -> list[object]:
        return list(trailing(count, "last")) if keeps else [None] * count

    inputs = {i: [*trailing(rank), *last(site.rank(i) - rank)] for i, rank in leading.items()}
    outputs = [[*trailing(max(leading.values())), *last(count)] for count in gives]
    whole = trailing(3, "last")
    if site.op.type == "SoftmaxCrossEntropyWithLogits" and _broadcasts(site):
        whole += trailing(1)  # TensorFlow then infers a wrong shape, and optimizes by that
    usual = Axes(site, inputs, outputs, whole=whole, broadcasts=True)
    if site.op.type in classes.SOFTMAXES:
        return classes.OverClasses(site, usual, site.rank(0) - 1)
    return usual


def _broadcasts(site: Site) -> bool:
    return any(a != b and 1 in (a, b) for a, b in zip(site.shape(0), site.shape(1), strict=False))


@rule("Qr SelfAdjointEigV2 Svd")
def decomposition(site: Site) -> Rule:
    """Vectors that were not asked for are placeholders, which have no axis for the batch."""
    op, leading = site.op, list(range(site.rank(0) - 2))
    matrix = [*leading, None, None]
    if op.type == "Qr":
        return Axes(site, {0: leading}, [matrix, matrix])
    vectors = matrix if op.attr("compute_uv", op.attr("compute_v")) else None
    outputs = [[*leading, None], *[vectors] * (len(op.dtypes) - 1)]
    return Axes(site, {0: leading}, outputs, otherwise=REPLICATED)


@rule("MatrixDiagV3 MatrixDiagPartV3 MatrixSetDiagV3")
def diagonals(site: Site) -> Rule:
    setting = site.op.type == "MatrixSetDiagV3"
    if len(set(site.ints(2 if setting else 1))) > 1:  # a band of diagonals
        raise NoRuleError
    takes, gives = {"MatrixDiagV3": (1, 2), "MatrixDiagPartV3": (2, 1)}.get(site.op.type, (2, 2))
    leading = list(range(site.rank(0) - takes))
    inputs = {0: leading, 1: leading} if setting else {0: leading}
    return Axes(site, inputs, [[*leading, *[None] * gives]])


@rule("Select")
def select(site: Site) -> Rule:
    """Its condition is a scalar, a vector along the first axis, or as large as the rest."""
    axes = list(range(site.rank(1)))
    return Axes(site, {0: axes[: site.rank(0)], 1: axes, 2: axes}, [axes])


@rule("BiasAdd BiasAddGrad")
def bias(site: Site) -> Rule:
    axes = list(range(site.rank(0)))
    channels = [axes[1 if site.op.attr("data_format") == "NCHW" else -1]]
    if site.op.type == "BiasAdd":
        return Axes(site, {0: axes, 1: channels}, [axes])
    return Axes(site, {0: axes}, [channels], otherwise=PARTIAL)


@rule("Bitcast")
def bitcast(site: Site) -> Rule:
    takes, gives = site.inputs[0].dtype.size, site.op.dtypes[0].size
    axes: list[int | None] = list(range(site.rank(0)))
    axes = axes[:-1] if takes < gives else axes  # the last axis goes into the wider dtype
    return Axes(site, {0: axes}, [[*axes, None] if takes > gives else axes])


@rule("EnsureShape")
def ensure_shape(site: Site) -> Rule:
    axes, wanted = list(range(site.rank(0))), site.op.attr("shape")

    def emit(local: Local) -> list[Tensor]:
        layout = local.plan.inputs[0]
        if wanted.rank != len(axes) or not isinstance(layout, Split):
            return local.run()
        return local.run(shape=[None if i == layout.axis else n for i, n in enumerate(wanted)])

    pairs = zip(axes, wanted, site.shape(0), strict=False) if wanted.rank else ()
    unproven = [axis for axis, size, has in pairs if size not in (None, has)]
    return Axes(site, {0: axes}, [axes], whole=unproven, emit=emit)
