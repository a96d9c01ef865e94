"""Convolutions, pools and other ops that treat each entry of the first axis by itself."""

from typing import NamedTuple

from tfmulti.partition.layouts import PARTIAL, NoRuleError, Site
from tfmulti.partition.rules.base import Axes, PartlyKnown, Rule, rule
from tfmulti.partition.shapes import sizes


class _Form(NamedTuple):
    batched: tuple[int, ...]  # the inputs whose first axis is the batch
    shape: int | None = None  # the input that spells out the result's shape
    like: int | None = None  # the input that has the result's shape
    sums: bool = False  # the result is a sum over the batch


_FORMS = {
    """
    AvgPool AvgPool3D Conv Conv2D Conv3D DepthToSpace DepthwiseConv2dNative Dilation2D
    ExtractImagePatches ExtractVolumePatches MaxPool MaxPool3D MaxPoolV2 ResizeArea
    ResizeBicubic ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad ScaleAndTranslate
    SpaceToDepth
    """: _Form((0,)),
    "LRN": _Form((0,), like=0),
    "ExtractGlimpse ExtractGlimpseV2": _Form((0, 2)),
    "LRNGrad MaxPool3DGrad MaxPoolGrad MaxPoolGradV2": _Form((0, 1, 2), like=0),
    "MaxPoolGradGrad MaxPool3DGradGrad": _Form((0, 1, 2), like=1),
    "ResizeBicubicGrad ResizeBilinearGrad ScaleAndTranslateGrad": _Form((0, 1), like=1),
    "Dilation2DBackpropInput": _Form((0, 2), like=0),
    "Dilation2DBackpropFilter": _Form((0, 2), like=1, sums=True),
    "AvgPoolGrad AvgPool3DGrad": _Form((1,), shape=0),
    """
    Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput
    """: _Form((2,), shape=0),
    """
    Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter
    """: _Form((0, 2), shape=1, sums=True),
}
_BY_TYPE = {name: form for names, form in _FORMS.items() for name in names.split()}


@rule(" ".join(_BY_TYPE))
def by_example(site: Site) -> Rule:
    form = _BY_TYPE[site.op.type]
    _refuse_windows_over_examples(site)
    shape: PartlyKnown = [
        site.shape(form.batched[0])[0],
        *[None] * (site.rank(form.batched[0]) - 1),
    ]
    assert shape
    entries = {}
    if form.like is not None:
        shape = site.shape(form.like)
    elif form.shape is not None and len(site.entries(form.shape)) == len(shape):
        shape = site.entries(form.shape)
        entries = {} if form.sums else {form.shape: "b"}
    if channels := _with_channels(site, shape):
        return channels
    inputs = dict.fromkeys(form.batched, "b")
    outputs = ["" if form.sums else "b"]
    return Axes(site, inputs, outputs, entries, otherwise=PARTIAL, given={0: shape})


def _with_channels(site: Site, shape: PartlyKnown) -> Rule | None:
    """A convolution with no groups can also be split by its input's or its output's channels."""
    op = site.op
    if not op.type.startswith("Conv") or op.attr("groups", 1) != 1:
        return None
    window: list[str | None] = [None] * (len(shape or ()) - 2)
    is_first = op.attr("data_format").startswith(("NC", "CHANNELS_FIRST"))
    x, y = (["b", name, *window] if is_first else ["b", *window, name] for name in "io")
    kernel = [*window, "i", "o"]
    if "BackpropInput" in op.type:
        inputs, entries, output = {1: kernel, 2: y}, {0: x}, x
    elif "BackpropFilter" in op.type:
        inputs, entries, output = {0: x, 2: y}, {1: kernel}, kernel
    else:
        inputs, entries, output = {0: x, 1: kernel}, {}, y
    given = [(labels, site.shape(index)) for index, labels in inputs.items()]
    spelled = [(labels, site.entries(index)) for index, labels in entries.items()]
    if any(len(labels) != len(has) for labels, has in (*given, *spelled)):
        return None
    taken = {has[labels.index("i")] for labels, has in (*given, *spelled) if "i" in labels}
    if len(taken) > 1 or None in taken:
        return None
    return Axes(site, inputs, [output], entries, otherwise=PARTIAL, given={0: shape})


def _refuse_windows_over_examples(site: Site) -> None:
    op = site.op
    windows = [op.attr(name) for name in ("dilations", "ksize", "ksizes", "rates", "strides")]
    if op.type in ("MaxPoolV2", "MaxPoolGradV2"):
        windows += [site.ints(-2), site.ints(-1)]
    if any(window[0] != 1 for window in windows if window) or op.is_stateful:
        raise NoRuleError
    if any(op.attr("explicit_paddings", [])[:2]):
        raise NoRuleError


@rule("MaxPoolWithArgmax")
def pool_with_places(site: Site) -> Rule:
    _refuse_windows_over_examples(site)
    if site.op.attr("include_batch_in_index") or site.op.attr("ksize")[-1] != 1:
        raise NoRuleError
    pooled = ["b", None, None, "c"]
    return Axes(site, {0: pooled}, [pooled, pooled], whole=["c"])


@rule("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
def transform(site: Site) -> Rule:
    """It takes one transform for each image, or one for all."""
    shape = [site.shape(0)[0], *site.entries(2), site.shape(0)[-1]]
    return Axes(site, {0: "b", 1: "b"}, ["b"], broadcasts=True, given={0: shape})


@rule("CropAndResize")
def crop(site: Site) -> Rule:
    """Any box may be of any image. `numbering` has the case where each is of its own example."""
    shape = [site.shape(1)[0], *site.entries(3), site.shape(0)[-1]]
    return Axes(site, {1: "b", 2: "b"}, ["b"], given={0: shape})


@rule("SpaceToBatchND BatchToSpaceND")
def dilation(site: Site) -> Rule:
    """A dilated convolution lays the blocks of a grid out as several runs through the batch."""
    batch, blocks = site.shape(0)[0], sizes.product(site.ints(1))
    spreads = site.op.type == "SpaceToBatchND"
    size = sizes.product([batch, blocks]) if spreads else sizes.quotient(batch, blocks)
    shape = [size, *[None] * (site.rank(0) - 1)]
    return Axes(site, {0: "b"}, ["b"], periodic="b", given={0: shape})
