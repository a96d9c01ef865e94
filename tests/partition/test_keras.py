"""Keras's built-in layers, losses and metrics: each is right on slices, and few need a gather."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, metrics

from tests.partition.kit import Input, Step, uniform, with_gradients
from tests.training.test_sweeps import make_metric, public

pytestmark = pytest.mark.slow

GATHERING = {
    "CutMix": "blends each example with another",
    "MixUp": "blends each example with another",
    "Mosaic": "makes each image from four",
    "Circle loss": "compares all pairs of examples",
    "CTC loss": "with an open batch size, fills its table of paths with a scatter",
    "ContrastLimitedAdaptiveHistogramEqualization": "indexes one flat table for all images",
    "RandomElasticTransform": "loops over the examples",
    "HashedCrossing": "goes through a sparse tensor, whose size depends on the data",
    "TextVectorization": "goes through a ragged tensor, whose size depends on the data",
}
NOT_IN_A_STEP = {
    "InputLayer": "has no call",
    "Wrapper": "has no call",
    "FlaxLayer": "needs JAX",
    "JaxLayer": "needs JAX",
    "TorchModuleWrapper": "needs PyTorch",
    "TFSMLayer": "runs whatever was saved",
}
# TensorFlow itself takes minutes and gigabytes for the gradients of their many branches.
NO_GRADIENT = ("AugMix", "RandAugment")
SLOW = (*NO_GRADIENT, "Equalization")

BATCH = 7
IMAGES, VOLUMES = uniform("b883", b=BATCH), uniform("b4443", b=BATCH)
SERIES, TABLE = uniform("b64", b=BATCH), uniform("b4", b=BATCH)
TOKENS = Input((uniform("b3", b=BATCH).array * 5).astype("int32"), "b3")
TEXT = Input(np.array([["a b"], ["b"], ["c a a"]] * 3, object)[:BATCH], "b1")
BY_RANK = {"1D": SERIES, "2D": IMAGES, "3D": VOLUMES}

# By a part of the class's name: its arguments and its inputs. The first that fits counts.
LAYERS = {
    "ConvLSTM1D": ((2, 2), [IMAGES]),
    "ConvLSTM2D": ((2, 2), [VOLUMES]),
    "ConvLSTM3D": ((2, 2), [uniform("b23332", b=BATCH)]),
    "DepthwiseConv": ((2,), None),
    "Conv": ((2, 2), None),
    "Global": ((), None),
    "Pool": ((2,), None),
    "Cropping UpSampling ZeroPadding": ((1,), None),
    "SpatialDropout": ((0.5,), None),
    "Dropout GaussianNoise": ((0.5,), [TABLE]),
    "ActivityRegularization": ((0.1,), [TABLE]),
    "Activation": (("gelu",), [TABLE]),
    "EinsumDense": (("ab,bc->ac", 3), [TABLE]),
    "Dense GRU LSTM SimpleRNN": ((3,), [SERIES]),
    "Embedding": ((5, 2), [TOKENS]),
    "CategoryEncoding Hashing": ((5,), [TOKENS]),
    "HashedCrossing": ((5,), [Input(TOKENS.array[:, 0], "b")] * 2),
    "QueryAttention": ((2, 4, 2), [SERIES] * 2),
    "MultiHeadAttention": ((2, 3), [SERIES] * 2),
    "Attention Add Average Concatenate Maximum Minimum Multiply Subtract": ((), [SERIES] * 2),
    "Dot": ((1,), [TABLE] * 2),
    "GroupNormalization": ((2,), [SERIES]),
    "Lambda": ((tf.square,), [TABLE]),
    "Permute": (((2, 1),), [SERIES]),
    "RepeatVector": ((2,), [TABLE]),
    "Reshape": (((-1, 2),), [SERIES]),
    "Rescaling": ((0.5,), [IMAGES]),
    "Discretization": (([0.3, 0.6],), [TABLE]),
    "MelSpectrogram": ((8, 4, 8, "hann", 100, 3, 1.0), [uniform("bt", b=BATCH, t=32)]),
    "STFTSpectrogram": (("log", 8, 4), [uniform("bt1", b=BATCH, t=32)]),
    "CenterCrop RandomCrop Resizing": ((4, 4), [IMAGES]),
    "RandomTranslation": ((0.2, 0.2), [IMAGES]),
    "RandomPosterization": ((4,), [IMAGES]),
    "RandomBrightness RandomContrast RandomRotation RandomZoom RandomShear": ((0.2,), [IMAGES]),
    "RandomColorDegeneration RandomHue RandomSaturation RandomSharpness": ((0.2,), [IMAGES]),
    "MaxNumBoundingBoxes": ((2,), [IMAGES]),
    "": ((), [IMAGES]),
}
COMPOSED = {
    "AugMix": (lambda: layers.AugMix(num_chains=1, chain_depth=1), [IMAGES]),
    "Bidirectional": (lambda: layers.Bidirectional(layers.GRU(2)), [SERIES]),
    "IntegerLookup": (lambda: layers.IntegerLookup(vocabulary=[1, 2]), [TOKENS]),
    "Pipeline": (lambda: layers.Pipeline([layers.RandomFlip(), layers.Rescaling(2)]), [IMAGES]),
    "RandomColorJitter": (lambda: layers.RandomColorJitter((0, 1), 0.1, 0.1, 0.1, 0.1), [IMAGES]),
    "SpectralNormalization": (lambda: layers.SpectralNormalization(layers.Dense(2)), [TABLE]),
    "StackedRNNCells": (lambda: layers.RNN([layers.GRUCell(2), layers.LSTMCell(2)]), [SERIES]),
    "StringLookup": (lambda: layers.StringLookup(vocabulary=["b"]), [TEXT]),
    "TextVectorization": (lambda: layers.TextVectorization(vocabulary=["a", "b"]), [TEXT]),
    "TimeDistributed": (lambda: layers.TimeDistributed(layers.Dense(2)), [SERIES]),
    "RNN": (lambda: layers.RNN(layers.SimpleRNNCell(2), return_sequences=True), [SERIES]),
}


def layer_and_inputs(name):
    if name in COMPOSED:
        return COMPOSED[name][0](), COMPOSED[name][1]
    if name.endswith("Cell"):
        return layers.RNN(getattr(layers, name)(2)), [SERIES]
    arguments, inputs = next(
        entry for parts, entry in LAYERS.items() if any(p in name for p in parts.split() or [""])
    )
    inputs = inputs or [next(given for rank, given in BY_RANK.items() if rank in name)]
    return getattr(layers, name)(*arguments), inputs


def layer_step(name, unknown):
    layer, inputs = layer_and_inputs(name)

    def call(*given):
        takes_list = len(given) > 1 and not name.endswith(("QueryAttention", "HeadAttention"))
        return layer(*([list(given)] if takes_list else given), training=True), layer.losses

    call(*(tf.constant(each.array) for each in inputs))
    weights = [weight.value for weight in layer.trainable_weights]
    step = call if name in NO_GRADIENT else with_gradients(call, weights)
    return Step(step, inputs, unknown=unknown)


def _labels(name):
    numbers = Input(TOKENS.array[:, 0] % 4, "b")
    by_number = ("Sparse", "Circle", "CategoricalGeneralized", "IoU", "MeanIoU")
    return numbers if name.startswith(by_number) else Input(np.eye(4, dtype="f")[numbers[0]], "b4")


def loss_step(name, unknown):
    inputs = [_labels(name), TABLE, uniform("b", b=BATCH)]
    if name == "CTC":
        inputs[:2] = [Input(TOKENS.array[:, :2] % 3 + 1, "b2"), SERIES]
    return Step(with_gradients(getattr(losses, name)()), inputs, unknown=unknown)


def metric_step(name, unknown):
    metric = make_metric(name)

    def update(labels, scores):
        scores = tf.argmax(scores[:, :3], 1) if name in ("IoU", "MeanIoU") else scores
        labels = labels % 3 if name in ("IoU", "MeanIoU") else labels
        labels, scores = (x[:, :3] if name.startswith("OneHot") else x for x in (labels, scores))
        metric.update_state(*([scores] if name in ("Mean", "Sum") else [labels, scores]))
        return metric.result()

    return Step(update, [_labels(name), TABLE], unknown=unknown)


STEPS = {
    **dict.fromkeys(public(layers, layers.Layer, NOT_IN_A_STEP), layer_step),
    **{f"{name} loss": loss_step for name in public(losses, losses.Loss)},
    **{f"{name} metric": metric_step for name in public(metrics, metrics.Metric)},
}


@pytest.mark.parametrize("unknown", [pytest.param("", marks=pytest.mark.thorough), "b"])
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.thorough if name in SLOW else ()) for name in STEPS],
)
def test_it_is_right_on_slices_and_gathers_only_if_listed(name, unknown):
    keras.utils.set_random_seed(0)
    step = STEPS[name](name.split()[0], unknown).check(1e-3)
    gathers = name in GATHERING and (name, unknown) != ("CTC loss", "")
    assert bool(step.gathers) == gathers, step.gathers
