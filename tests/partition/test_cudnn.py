"""cuDNN's RNNs have no CPU kernel, so these tests read what each device would run."""

import hypothesis
import pytest
import tensorflow as tf
from hypothesis import strategies

from tests.partition.kit import COUNTS, Step, seeded, uniform, with_gradients


def _gru(x, state, weights):
    given = {"input_h": state, "input_c": 0.0, "params": weights, "rnn_mode": "gru"}
    return tf.ensure_shape(tf.raw_ops.CudnnRNN(input=x, **given)[1], state.shape)


def _decoded(x, weights):
    def advance(time, state):
        return time + 1, _gru(x[:, time][None], state, weights)

    return tf.while_loop(lambda time, _: time < 5, advance, [0, tf.zeros([1, 7, 2])])[1]


def _in_a_branch(x, weights):
    state = tf.zeros([1, 7, 2])
    return tf.cond(weights[0] > 0, lambda: _gru(x[:, 0][None], state, weights), lambda: state)


def _on_a_constant(x, weights):
    return _gru(tf.ones([5, 7, 3]), tf.zeros([1, 7, 2]), weights)[0] * x[:, 0, :2]


@pytest.mark.parametrize("forward", [_decoded, _in_a_branch, _on_a_constant])
def test_cudnn_is_split_in_loops_and_branches_and_on_whole_inputs(forward):
    step = Step(with_gradients(forward), [uniform("b53", b=7), uniform("p", p=42)])
    assert (step.gathers, step.summary.fallback) == ([], "")
    nodes = [node for each in step.partitioned.definitions for node in each.node_def]
    assert len({node.device for node in nodes if node.op == "CudnnRNNBackprop"}) == 3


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
