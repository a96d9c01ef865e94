"""Check a backup against a model and load it, in two stages if the first step makes variables."""

import collections
import os
import re
import tempfile
import warnings
from collections.abc import Sequence

import h5py
import keras
import tensorflow as tf

from tfmulti.aliases import Optimizer
from tfmulti.checkpoint import inventory, values
from tfmulti.checkpoint.state import State, refusal
from tfmulti.compat import saving as compat
from tfmulti.compat.patching.hooks import is_library
from tfmulti.devices.group import Group
from tfmulti.training.hooks import optimizers


class Loader:
    """For a backup that has every variable's value. `path` is a local copy of the file `name`."""

    def __init__(
        self, group: Group, model: keras.Model, state: State, path: str, name: str
    ) -> None:
        self._group, self._model, self._state = group, model, state
        self._path, self._name = path, name

    def begin(self) -> bool:
        """Load what exists before the step is traced. Returns whether that was all."""
        model, stored = self._model, values.shapes(self._path)
        weights = model.weights
        if len(weights) != sum(name.startswith("weights/") for name in stored):
            return False
        pairs = zip(inventory.optimizers(model), self._state.trained, strict=False)
        for optimizer, numbers in pairs:
            if numbers is not None:
                self._build(optimizer, [weights[number] for number in numbers])
        named = inventory.of(model)
        self._check({name: stored[name] for name in named if name in stored}, named)
        self._load_as_keras_does()  # some layers derive more than variables from the file
        values.load(self._path, named)
        return stored.keys() == named.keys()

    def complete(self, handles: Sequence[tf.Tensor]) -> None:
        """Load it all again. `handles` are the step's, if `begin` has asked for its trace."""
        named = inventory.of(self._model, handles)
        self._check(values.shapes(self._path), named)
        values.load(self._path, named)

    def _check(self, stored: dict[str, tuple[int, ...]], named: dict[str, inventory.Held]) -> None:
        if name := values.mismatch(stored, named):
            its = f"the shape {stored[name]}" if name in stored else "nothing"
            own = f"the shape {named[name].shape}" if name in named else "nothing"
            raise self._of_another(name, f"for the variable '{name}' it has {its}, and this {own}")

    def _of_another(self, part: str, detail: str) -> Exception:
        what = "optimizer" if "optimizer" in part else "model"
        return refusal(self._name, f"is of another {what}: {detail}")

    def _build(self, optimizer: Optimizer, weights: Sequence[keras.Variable]) -> None:
        if optimizer.built:
            return
        if self._group.replicas > 1:
            optimizers.build(self._group, optimizer, weights)
        else:
            optimizer.build(weights)

    def _load_as_keras_does(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Skipping variable loading")  # `complete` loads them
            self._model.load_weights(self._path)


class WeightsLoader(Loader):
    """For a backup that has only what Keras saves: of format 1 or 2, or by plain Keras."""

    def begin(self) -> bool:
        model = self._model
        if model.optimizer is not None and is_library(model.train_step):
            self._build(model.optimizer, model.trainable_weights)
        is_built = all(optimizer.built for optimizer in inventory.optimizers(model))
        self._load(is_built=is_built)
        return is_built

    def complete(self, handles: Sequence[tf.Tensor]) -> None:
        self._load(is_built=True)

    def _load(self, *, is_built: bool) -> None:
        with tempfile.TemporaryDirectory(prefix="tfmulti-") as folder:
            compat.save_weights(self._model, fresh := os.path.join(folder, "own.weights.h5"))
            self._compare(_layout(self._path), _layout(fresh), is_built=is_built)
        # Keras has merged the adapters into the kernels and zeroes both factors, which leaves
        # neither a gradient. With the first factor as it starts, the model computes the same.
        factors = [(factor, factor.numpy()) for factor in compat.adapters(self._model)]
        self._load_as_keras_does()
        for factor, value in factors:
            factor.assign(value)

    def _compare(self, stored: "_Layout", own: "_Layout", *, is_built: bool) -> None:
        for part in sorted(stored.keys() | own.keys()):
            (its_name, its), (name, shapes) = stored.get(part, ("", [])), own.get(part, ("", []))
            if part.startswith("optimizer") and its_name and name and its_name != name:
                raise self._of_another(part, f"it has {its_name}, and this fit {name}")
            # Metrics get their variables in the first step, and so do some optimizers their slots.
            is_early = part in own and not part.startswith("layers") and len(shapes) < len(its)
            if its != shapes and not (is_early and (not is_built or not shapes)):
                raise self._of_another(part, f"for '{part}' it has {its}, and this {shapes}")


# For each layer, optimizer or metric of a weights file: its name, and the shapes of its variables.
_Layout = dict[str, tuple[str, list[tuple[int, ...]]]]


def _layout(path: str) -> _Layout:
    shapes = collections.defaultdict(list)
    layout: _Layout = {}
    with h5py.File(path, "r") as file:
        for name, array in values.arrays(file).items():
            shapes[os.path.dirname(name)].append(array.shape)

        def note(name: str, item: h5py.HLObject) -> None:
            if os.path.basename(name) == "vars":
                unnumbered = re.sub(r"_\d*", "", item.attrs.get("name", "")).lower()
                layout[os.path.dirname(name)] = unnumbered, shapes[name]

        file.visititems(note)
    return layout
