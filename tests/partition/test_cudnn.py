"""cuDNN's RNNs have no CPU kernel, so these tests read what each device would run."""

import hypothesis
import pytest
import tensorflow as tf
from hypothesis import strategies

from tests.partition.kit import COUNTS, Step, seeded, uniform, with_gradients


@pytest.mark.parametrize("version", ["", "V2", "V3"])
@seeded(4)
@hypothesis.given(
    COUNTS,
    strategies.sampled_from(["lstm", "gru"]),
    strategies.sampled_from(["", "b", "bt"]),
    strategies.booleans(),
)
def test_each_device_runs_cudnn_on_its_own_examples(version, counts, mode, unknown, batch_first):
    def recur(x, weights):
        state, more = tf.zeros([1, tf.shape(x)[0], 2]), {}
        if version == "V3":
            lengths = tf.reduce_sum(tf.cast(x[..., 0] > 0.5, tf.int32), 1)
            more = {"sequence_lengths": lengths, "time_major": not batch_first}
        if more.get("time_major", True):
            x = tf.transpose(x, [1, 0, 2])
        else:
            state = tf.transpose(state, [1, 0, 2])
        second = state if mode == "lstm" else 0.0
        op = getattr(tf.raw_ops, f"CudnnRNN{version}")
        return op(input=x, input_h=state, input_c=second, params=weights, rnn_mode=mode, **more)[:2]

    inputs = [uniform("bt3", b=sum(counts), t=5), uniform("p", p=56)]
    step = Step(with_gradients(recur), inputs, counts, unknown)
    assert (step.gathers, step.summary.split_share) == ([], 1)
    assert step.summary.reduced >= 56 * 4
    nodes = {node.name: node for node in step.partitioned.definitions[-1].node_def}
    backward = [node for node in nodes.values() if node.op == f"CudnnRNNBackprop{version}"]
    assert len({node.device for node in backward}) == len(counts)
    for node in backward:
        workspace = nodes[node.input[-1].partition(":")[0]]
        assert (workspace.op, workspace.device) == (f"CudnnRNN{version}", node.device)
