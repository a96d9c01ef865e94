"""Text and look-ups, and the ops that make ragged and sparse tensors dense.

Ragged and sparse tensors stay whole, since their sizes depend on the data. These rules say which
axis of the dense result is the batch, so that it can be split from there on.
"""

from tfmulti.partition.layouts import NoRuleError, Site
from tfmulti.partition.rules.base import Axes, Rule, rule
from tfmulti.partition.rules.elementwise import elementwise
from tfmulti.partition.shapes import sizes

rule("""
    AsString DecodeBase64 EncodeBase64 RegexFullMatch RegexReplace StaticRegexFullMatch
    StaticRegexReplace StringJoin StringLength StringLower StringStrip StringToHashBucket
    StringToHashBucketFast StringToHashBucketStrong StringToNumber StringUpper Substr
    UnicodeScript UnicodeTranscode
""")(elementwise)

DENSIFYING = "RaggedBincount RaggedTensorToTensor SparseTensorDenseMatMul SparseToDense"


@rule("LookupTableFindV2")
def lookup(site: Site) -> Rule:
    """Keys and values may be vectors, and each key may have its own default."""
    axes = list(range(site.rank(1)))
    found = site.op.shapes[0] if site.op.shapes else None
    if site.rank(2) or found is None or len(found) != len(axes):
        raise NoRuleError
    return Axes(site, {1: axes}, [axes])


@rule("ReduceJoin")
def join(site: Site) -> Rule:
    axes = list(range(site.rank(0)))
    joined, keeps = site.axes(1, len(axes)), site.op.attr("keep_dims")
    if not joined:
        raise NoRuleError
    return Axes(
        site, {0: axes}, [[None if a in joined else a for a in axes if keeps or a not in joined]]
    )


@rule("SparseToDense")
def sparse_to_dense(site: Site) -> Rule:
    return Axes(site, {}, [None], given={0: site.entries(1)})


@rule("SparseTensorDenseMatMul")
def sparse_product(site: Site) -> Rule:
    rows = site.entries(2)[1 if site.op.attr("adjoint_a") else 0]
    columns = site.shape(3)[0 if site.op.attr("adjoint_b") else 1]
    return Axes(site, {}, [None], given={0: [rows, columns]})


@rule("RaggedBincount")
def ragged_counts(site: Site) -> Rule:
    rows = sizes.difference(site.shape(0)[0], 1)
    return Axes(site, {}, [None], given={0: [rows, *site.entries(2)]})


@rule("RaggedTensorToTensor")
def ragged_to_dense(site: Site) -> Rule:
    kinds = [kind.decode() for kind in site.op.attrs["row_partition_types"].list.s]
    rank = site.rank(1) + len(kinds) - kinds.count("FIRST_DIM_SIZE")
    shape: list[sizes.Size | None] = [None] * rank
    shape = site.entries(0) if site.rank(0) else shape
    if shape[0] == -1 or not site.rank(0):
        is_given = kinds[0] == "FIRST_DIM_SIZE"
        shape[0] = site.entries(3)[0] if is_given else sizes.difference(site.shape(3)[0], 1)
    return Axes(site, {}, [None], given={0: [None if size == -1 else size for size in shape]})
