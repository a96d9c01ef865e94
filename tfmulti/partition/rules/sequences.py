"""Fused recurrent layers and other ops on sequences. A loop over time needs no rule."""

import dataclasses

from tfmulti.partition.layouts import PARTIAL, PRIVATE, REPLICATED, Layout, NoRuleError, Site, Split
from tfmulti.partition.rules.base import Axes, Labels, OpPlan, Rule, rule


@dataclasses.dataclass
class _WithWorkspaces(Axes):
    """cuDNN's backward pass reads what the forward pass left on the same device."""

    workspaces: range = range(0)

    def plan(self, operand: int, split: Split) -> OpPlan | None:
        workspaces = (self.site.inputs[index] for index in self.workspaces)
        if not all(PRIVATE in (workspace.layout, *workspace.converted) for workspace in workspaces):
            return None  # the forward pass ran whole
        if plan := super().plan(operand, split):
            for index in self.workspaces:
                plan.inputs[index] = PRIVATE
        return plan


def _cudnn_labels(site: Site) -> tuple[str, str, str, str]:
    """Those of the input, the output and the two states. Only an LSTM has a second state."""
    if site.op.is_stateful:  # it drops out at random
        raise NoRuleError
    time_major = site.op.attr("time_major", True)
    state = "lbu" if time_major else "blu"
    second = state if site.op.attr("rnn_mode") == "lstm" else ""
    return ("tbi", "tbo", state, second) if time_major else ("bti", "bto", state, second)


@rule("CudnnRNN CudnnRNNV2 CudnnRNNV3")
def cudnn(site: Site) -> Rule:
    given, result, first, second = _cudnn_labels(site)
    inputs = {0: given, 1: first, 2: second} | ({4: "b"} if len(site.inputs) > 4 else {})
    spare = len(site.op.dtypes) - 3
    outputs: list[Labels | None] = [result, first, second or None, *[None] * spare]
    others: list[Layout | None] = [None, None, REPLICATED, *[PRIVATE] * spare]
    return Axes(site, inputs, outputs, whole="tilou", otherwise=others)


@rule("CudnnRNNBackprop CudnnRNNBackpropV2 CudnnRNNBackpropV3")
def cudnn_gradient(site: Site) -> Rule:
    given, result, first, second = _cudnn_labels(site)
    lengths = ["b"] if site.op.type.endswith("V3") else []
    labels = [given, first, second, "p", *lengths, *[result, first, second] * 2]
    return _WithWorkspaces(
        site,
        dict(enumerate(labels)),
        [given, first, second or None, "p"],
        whole="tiloup",
        otherwise=[None, None, REPLICATED, PARTIAL],
        workspaces=range(len(labels), len(site.inputs)),
    )


@rule("ReverseSequence")
def reverse(site: Site) -> Rule:
    axes, batch = list(range(site.rank(0))), site.op.attr("batch_dim")
    return Axes(site, {0: axes, 1: [axes[batch]]}, [axes], whole=[axes[site.op.attr("seq_dim")]])
