"""Which of a script's `fit` calls a backup belongs to.

A backup lists the fits that had finished with its folder before its own began. A script that runs
again makes the same calls in the same order, so a fit finds its backup by its place among the fits
that look like it. That also holds if the script now skips fits that look different.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence

import keras

from tfmulti import digests
from tfmulti.checkpoint import inventory
from tfmulti.compat import keras_models
from tfmulti.compat.state import variables


@dataclasses.dataclass(frozen=True)
class Fit:
    """A `fit` as it was when it began. Backups store the fields under these names."""

    model: str  # a digest of `layers`
    optimizers: str  # their classes
    settings: Mapping[str, object]  # of the optimizers
    options: str  # a digest of the layers' settings and the loss
    data: str  # a digest of its source
    start: int  # a checksum of the weights and the optimizers
    initial_epoch: int
    length: Sequence[int | None]  # the epochs, the steps in each, and the batches

    @staticmethod
    def of(model: keras.Model, data: str, initial_epoch: int, length: list[int | None]) -> "Fit":
        nested = [
            inner
            for optimizer in inventory.optimizers(model)
            for inner in variables.nested_optimizers(optimizer)
        ]
        settings = {
            f"{key} of optimizer {number + 1}": value
            for number, optimizer in enumerate(nested)
            for key, value in {**_scalars(optimizer), **_rate(optimizer)}.items()
        }
        loss = getattr(model, "loss", None)
        loss = getattr(loss, "name", getattr(loss, "__name__", loss if type(loss) is str else None))
        return Fit(
            digests.of(layers(model)),
            " and ".join(type(optimizer).__name__ for optimizer in nested) or "no optimizer",
            settings,
            digests.of([loss, *map(_scalars, _parts(model))]),
            data,
            inventory.checksum(map(inventory.value, inventory.of(model).values())),
            initial_epoch,
            length,
        )


def _kind(fit: Fit) -> object:
    return fit.model, fit.optimizers


def _setup(fit: Fit) -> object:
    return _kind(fit), fit.settings, fit.options, fit.initial_epoch


# From the closest likeness to the loosest. Seeds may be missing, and a script may be edited.
_LIKENESS: Sequence[Callable[[Fit], object]] = (
    lambda fit: (_setup(fit), fit.data, fit.start),
    lambda fit: (_setup(fit), fit.data),
    _setup,
    _kind,
)


def owns(fit: Fit, finished: Sequence[Fit], lineage: Sequence[Fit]) -> bool | None:
    """Whether `fit`, after `finished`, is the last of `lineage`. None if none is like it."""
    *earlier, writer = lineage
    for look in _LIKENESS:
        own = look(fit)
        if own in map(look, lineage):
            places = [list(map(look, fits)).count(own) for fits in (finished, earlier)]
            return own == look(writer) and places[0] == places[1]
    return None


def layers(model: keras.Model) -> list[str]:
    """What makes the model this one and no other, as a line for each layer."""
    lines = []
    for layer in _parts(model):
        activation = getattr(getattr(layer, "activation", None), "__name__", None)
        lines.append(type(layer).__name__ + (f"({activation})" if activation else ""))
    for weight in model.weights:
        lines.append(
            f"a {'' if weight.trainable else 'non-'}trainable {tuple(weight.shape)} weight"
        )
    return lines


def difference(fit: Fit, own_layers: Sequence[str], writer: Fit, its_layers: Sequence[str]) -> str:
    """Why `fit` is not the `writer` of a backup."""
    if fit.model == writer.model:
        return f"is of another optimizer: it has {writer.optimizers}, and this fit {fit.optimizers}"
    pairs = itertools.zip_longest(its_layers, own_layers, fillvalue="nothing")
    its, own = next(((a, b) for a, b in pairs if a != b), ("other layers", "these"))
    return f"is of another model: it has {its} where this one has {own}"


def _parts(model: keras.Model) -> list[keras.Layer]:
    skipped = keras.Model | keras.layers.InputLayer
    return [layer for layer in keras_models.layers(model) if not isinstance(layer, skipped)]


def _scalars(holder: object) -> dict[str, object]:
    return {
        name: value
        for name, value in sorted(vars(holder).items())
        if type(value) in (bool, int, float, str, type(None))
        and name not in ("name", "built")
        and not name.startswith("_")
    }


def _rate(optimizer: keras.Optimizer) -> dict[str, float]:
    rates = variables.learning_rates(optimizer)
    return {rate.name: float(f"{float(rate.numpy()):.6g}") for rate in rates}
