"""Which line of Python makes an op, and which ops run eagerly."""

import contextlib
import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from traceback import FrameSummary

import keras
import tensorflow as tf

import tfmulti
from tfmulti.compat.patching.hooks import find

_callbacks = find("tensorflow.python.framework.op_callbacks")
# The folders of the three packages.
TENSORFLOW, KERAS, OURS = (os.path.dirname(m.__file__ or "") + os.sep for m in (tf, keras, tfmulti))
_TENSORFLOW, _KERAS, _OURS = map(re.escape, (TENSORFLOW, KERAS, OURS))
# These make the op that their caller asks for. The functions of `tf.nn` compute more than that.
_GO_BETWEEN = re.compile(rf"{_TENSORFLOW}(?!.*nn_impl)|{_KERAS}src.(ops|backend|utils)\W|{_OURS}")
_AVERAGES = re.compile(rf"{_KERAS}src.losses.loss\.py")
_BACKWARD = re.compile(rf"{_TENSORFLOW}.*imperative_grad\.py")

# This thread's frames, in which AutoGraph's generated code stands as the user's own lines.
stack: Callable[[], Sequence[FrameSummary]] = find("tensorflow.python.util.tf_stack:extract_stack")


def author(frames: Iterable[FrameSummary]) -> FrameSummary | None:
    """The innermost frame that is not part of TensorFlow's or Keras's plain ops."""
    return next((f for f in reversed(list(frames)) if not _GO_BETWEEN.match(f.filename)), None)


def reading_module() -> str | None:
    """The user's module that is reading a strategy's property now. None if a library is."""
    frame = inspect.currentframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(("tfmulti.", "tensorflow.python.distr")):
            return None if module.startswith(("keras.", "tensorflow.", "tf_keras.")) else module
        if frame.f_code.co_name == "__init__":  # a new strategy reads its own
            return None
        frame = frame.f_back
    return None


def is_loss_reduction(frame: FrameSummary) -> bool:
    """Whether this is where Keras averages a loss over the batch."""
    return bool(_AVERAGES.match(frame.filename))


def is_backward(frames: Iterable[FrameSummary]) -> bool:
    """Whether a tape is computing gradients."""
    return any(_BACKWARD.match(frame.filename) for frame in frames)


def is_generated(file: str) -> bool:
    """Whether AutoGraph wrote this module."""
    return os.path.basename(file).startswith("__autograph_generated_file")


def serial(tensor: object) -> int | None:
    """A number that no other eager tensor ever has."""
    return getattr(tensor, "_id", None)


@contextlib.contextmanager
def watching(see: Callable[[str, Sequence[object], Sequence[tf.Tensor]], None]) -> Iterator[None]:
    """Call `see(type, inputs, outputs)` after each op that this thread runs eagerly."""

    def callback(
        kind: str,
        inputs: Sequence[object],
        attrs: object,
        outputs: Sequence[tf.Tensor],
        op_name: str | None = None,
        graph: tf.Graph | None = None,
    ) -> None:
        if graph is None:
            see(tf.compat.as_str(kind), tf.nest.flatten(inputs), outputs or ())

    _callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        _callbacks.remove_op_callback(callback)
