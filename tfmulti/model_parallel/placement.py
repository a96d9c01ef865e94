"""Put every op of a traced step on the device of its stage.

TensorFlow keeps a layer's `tf.device` for the forward pass only. The backward pass, the weight
penalties and the optimizer would all run on the first GPU, and draw the whole model onto it.
"""

import contextlib
import math
import re
from collections.abc import Iterator

import tensorflow as tf

from tfmulti.compat.graph import stage_ops

# Backward ops are named after their forward op, so its name scope can carry the device.
_LABEL = re.compile(r"tfmulti_leg(\d+)_([A-Z]+)(\d+)")
_UNKNOWN_DIMENSION = 32


def short_name(device: str) -> str:
    """`GPU:1` for any spelling of that device."""
    spec = tf.DeviceSpec.from_string(device)
    return f"{spec.device_type}:{spec.device_index or 0}"


@contextlib.contextmanager
def leg(number: int, device: str) -> Iterator[None]:
    """Run a block, and later its gradient, on `device`. A leg is one stay on one device."""
    label = f"tfmulti_leg{number}_{short_name(device).replace(':', '')}"
    with tf.device(device), tf.name_scope(label):
        yield


class Placer:
    """A device function: an op runs in its leg, or else where its largest input is.

    It only ever places and orders ops, so it cannot change what they compute.
    """

    def __init__(self) -> None:
        # For each leg, an op that its new ops wait for: the end of the micro-batch before.
        self.gates: dict[int, tf.Operation] = {}
        # By a placeholder's id: what it stands for outside the trace, and the placeholder.
        self._captured: dict[int, tuple[tf.Tensor | None, tf.Tensor]] = {}

    def __call__(self, op: tf.Operation) -> str:
        device: str = op.device
        # The bodies of loops and branches carry the label in the name of their graph.
        if label := _LABEL.search(op.name) or _LABEL.search(getattr(op.graph, "name", "")):
            gate = self.gates.get(int(label[1]))
            if gate is not None and gate.graph is op.graph and len(op.inputs):
                stage_ops.run_after(op, gate)
            device = device or f"/device:{label[2]}:{label[3]}"
        device = device or self._nearest(op)
        if device:
            self._pull(op, device)
        return device

    def _nearest(self, op: tf.Operation) -> str:
        handles = [x for x in op.inputs if x.dtype == tf.resource]
        if handles:
            homes = {self._device_of(x) for x in handles}
            return homes.pop() if len(homes) == 1 else ""
        bulk = sorted((x for x in op.inputs if _bulk(x)), key=_bulk, reverse=True)
        return next(filter(None, map(self._device_of, bulk)), "")

    def _pull(self, op: tf.Operation, device: str) -> None:
        """Bring along inputs that were made from nothing large, such as zeros or labels."""
        pending = list(op.inputs)
        while pending:
            x = pending.pop()
            if not _bulk(x) or x.op.type == "Placeholder" or self._device_of(x):
                continue
            if all(operand.dtype != tf.resource for operand in x.op.inputs):
                stage_ops.set_device(x.op, device)
                pending.extend(x.op.inputs)

    def _device_of(self, x: tf.Tensor) -> str:
        if not tf.is_symbolic_tensor(x):  # captured from outside the trace
            return f"/device:{short_name(x.device)}" if x.dtype == tf.resource else ""
        if x.op.type == "Placeholder":
            if id(x) not in self._captured:
                # Each entry holds its placeholder too, so that the id stays its own.
                self._captured[id(x)] = (None, x)
                self._captured.update({id(pair[1]): pair for pair in x.graph.captures})
            outer = self._captured[id(x)][0]
            return "" if outer is None else self._device_of(outer)
        if x.op.type == "ReadVariableOp":  # reads are made with device functions switched off
            return self._device_of(x.op.inputs[0])
        return str(x.device)


def _bulk(x: tf.Tensor) -> int:
    """About how many values a tensor has, or 0 for scalars and shapes, which travel for free."""
    if x.dtype == tf.resource:
        return 0
    if x.dtype == tf.variant or x.shape.rank is None:  # a loop keeps its activations in variants
        return _UNKNOWN_DIMENSION
    size = math.prod(_UNKNOWN_DIMENSION if n is None else n for n in x.shape)
    return 0 if size <= 1 or (x.dtype == tf.int32 and x.shape.rank == 1) else size


def placer() -> Placer:
    """The placer of the function being traced. Eager code gets one that nothing consults."""
    return Placer() if tf.executing_eagerly() else stage_ops.device_rule(Placer)
