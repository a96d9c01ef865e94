"""Matrix products. Splitting an axis that is summed over leaves a partial sum."""

from collections.abc import Hashable, Sequence

from tfmulti.partition.layouts import PARTIAL, NoRuleError, Site
from tfmulti.partition.rules.base import Axes, Rule, rule, trailing


@rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def product(site: Site) -> Rule:
    names = ("transpose_a", "transpose_b") if site.op.type == "MatMul" else ("adj_x", "adj_y")
    left, right = map(site.op.attr, names)
    return _einsum(site, ["...ki" if left else "...ik", "...jk" if right else "...kj"], "...ij")


@rule("Einsum")
def einsum(site: Site) -> Rule:
    terms, arrow, result = site.op.attr("equation").replace(" ", "").partition("->")
    if not arrow:
        raise NoRuleError
    return _einsum(site, terms.split(","), result)


def _einsum(site: Site, terms: Sequence[str], result: str) -> Rule:
    def labels(term: str, dots: int) -> list[Hashable]:
        before, found, after = term.partition("...")
        return [*before, *(trailing(dots) if found else ()), *after]

    dots = [site.rank(i) - len(term.replace("...", "")) for i, term in enumerate(terms)]
    inputs = dict(enumerate(map(labels, terms, dots)))
    if any(len(each) != site.rank(i) for i, each in inputs.items()):
        raise NoRuleError
    return Axes(site, inputs, [labels(result, max(dots))], broadcasts=True, otherwise=PARTIAL)
