"""Ops that work along axes which an input names."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tfmulti.partition.layouts import PARTIAL, REPLICATED, NoRuleError, Site, Split, Value
from tfmulti.partition.lowering import collectives
from tfmulti.partition.nodes import Tensor
from tfmulti.partition.rules.base import Axes, Local, Rule, rule
from tfmulti.partition.rules.classes import OverClasses
from tfmulti.partition.shapes import sizes


@rule("Sum Mean Prod Max Min All Any EuclideanNorm")
def reduction(site: Site) -> Rule:
    axes = list(range(site.rank(0)))
    if site.inputs[1].known is None and site.inputs[1].reduces_to is not None:
        return _unbroadcast(site, site.inputs[1].reduces_to)
    reduced = site.axes(1, len(axes))
    keeps = site.op.attr("keep_dims")
    kept = [None if axis in reduced else axis for axis in axes if keeps or axis not in reduced]
    shape = tuple(1 if axis is None else site.shape(0)[axis] for axis in kept)
    found = Axes(site, {0: axes}, [kept], given={0: shape})
    dtype = site.op.dtypes[0]
    if site.op.type == "Sum":
        found.otherwise = PARTIAL
    elif site.op.type == "Mean" and dtype.is_floating:
        moment = _moment(site, reduced)
        found.otherwise = REPLICATED if moment else PARTIAL
        found.emit = functools.partial(_central_moment, moment) if moment else _mean
    elif site.op.type in ("Mean", "EuclideanNorm") and not dtype.is_floating:
        pass  # each device would round
    elif not dtype.is_complex:
        found.otherwise, found.emit = REPLICATED, functools.partial(_twice, shape)
    return found


def _unbroadcast(site: Site, target: sizes.Shape) -> Rule:
    """A gradient's sum over the axes that were broadcast, some of which only the run knows."""
    shape = site.shape(0)
    if site.op.type != "Sum" or not site.op.attr("keep_dims") or len(target) > len(shape):
        raise NoRuleError
    target += shape[len(target) :]  # a matrix product does not broadcast its last two axes
    axes = list(range(len(shape)))
    doubted = [axis for axis in axes if target[axis] not in (1, shape[axis])]
    kept = [None if target[axis] == 1 else axis for axis in axes]
    return Axes(site, {0: axes}, [kept], whole=doubted, otherwise=PARTIAL, given={0: target})


def _mean(local: Local) -> list[Tensor]:
    [mean] = local.run()
    if isinstance(local.plan.outputs[0], Split):
        return [mean]
    share = _shares(local, local.plan.split.division.count, mean.dtype)
    return [local.builder.op("Mul", mean, share)]


def _shares(local: Local, counts: Tensor, dtype: tf.DType) -> Tensor:
    builder, total = local.builder, local.plan.split.division.total
    operands = [builder.cast(operand, tf.float64) for operand in (counts, total)]
    exact = builder.op("RealDiv", *operands)
    for tensor in (*operands, exact):
        tensor.node.on_host = not tensor.node.values
    return builder.cast(exact, dtype)


def _twice(shape: sizes.Shape, local: Local) -> list[Tensor]:
    """A maximum, say, is the maximum of the devices' maxima."""
    [own] = local.run()
    if isinstance(local.plan.outputs[0], Split):
        return [own]
    table = collectives.stack(local.builder, own, shape, local.site.op)
    return [local.builder.op(local.site.op.type, table, local.builder.constant(0))]


class _Moment(NamedTuple):
    """`mean((x - centre) ** power)`, where the centre is the mean of `x` along the same axes."""

    x: Value
    centre: Value
    power: int


def _moment(site: Site, reduced: Sequence[int]) -> _Moment | None:
    term, power = site.inputs[0].origin, 1
    if term and term.op.type == "Square":
        term, power = term.inputs[0].origin, 2
    if term and term.op.type == "SquaredDifference" and power == 1:
        power = 2
    elif not term or term.op.type != "Sub":
        return None
    x, centre = term.inputs
    mean = centre.origin
    while mean and mean.op.type in ("Identity", "StopGradient"):
        mean = mean.inputs[0].origin
    if not mean or mean.op.type != "Mean" or mean.inputs[0] is not x:
        return None
    same = mean.op.attr("keep_dims") and set(mean.axes(1, site.rank(0))) == set(reduced)
    is_split = isinstance(x.layout, Split) and x.layout == site.inputs[0].layout
    fits = same and is_split and x.dtype in (tf.float32, tf.float64)
    return _Moment(x, centre, power) if fits and site.op.attr("keep_dims") else None


def _central_moment(moment: _Moment, local: Local) -> list[Tensor]:
    """Each device centres on its own mean, so a variance need not wait for the mean's all-reduce.

    Centred squares keep their digits where E[x²] - E[x]² loses them all, as at a mean of 3,000.
    """
    if isinstance(local.plan.outputs[0], Split):
        return local.run()
    builder, (x, centre, power), axes = local.builder, moment, local.inputs[1]
    op, shape = builder.op, centre.shape or ()

    def table() -> list[Tensor]:
        mean = op("Mean", x.tensor, axes, keep_dims=True)
        variance = op("Mean", op("SquaredDifference", x.tensor, mean), axes, keep_dims=True)
        both = collectives.stack(builder, op("Pack", [mean, variance]), (2, *shape), local.site.op)
        shares = _shares(local, local.plan.split.division.counts, x.dtype)
        shares = op("Reshape", shares, builder.constant([-1] + [1] * len(shape)))
        return [*op("Unpack", both, num=2, axis=1).node.outputs, shares]

    means, variances, shares = builder.remembered((x, axes), table)
    offsets = op("Sub", means, centre.converted.get(REPLICATED, centre).tensor)
    terms = offsets if power == 1 else op("AddV2", variances, op("Square", offsets))
    return [op("Sum", op("Mul", terms, shares), builder.constant(0))]


@rule("ArgMax ArgMin")
def position(site: Site) -> Rule:
    axes = list(range(site.rank(0)))
    [searched] = site.axes(1, len(axes))
    usual = Axes(site, {0: axes}, [[axis for axis in axes if axis != searched]])
    return OverClasses(site, usual, searched)


@rule("Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll")
def along(site: Site) -> Rule:
    axes = list(range(site.rank(0)))
    return Axes(site, {0: axes}, [axes], whole=site.axes(-1, len(axes)))
