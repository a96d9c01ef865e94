"""One random program, and its comparison with one device."""

import dataclasses
import random
import re
from unittest import mock

import numpy as np
import tensorflow as tf

import tfmulti
from tests.fuzz.language import NAMES, F, Line
from tfmulti.devices import shards
from tfmulti.devices.grid import Grid

UNFIT = "One device cannot run it, or tf.function differs there from eager execution."
# On one device too, XLA refuses the first, and may abort the process for the second.
_NOT_FOR_XLA = ("over_rows(", "tf.cast(tf.where(")


@dataclasses.dataclass(frozen=True)
class Setting:
    devices: int = 3
    xla: bool = False
    shard: str = "none"
    model_axis: int = 1  # how many of the devices share a slice of the batch, in a mesh

    def scope(self):
        return tfmulti.scope("cpu", virtual_devices=self.devices, shard=self.shard)


class Problem:
    """Three calls, with two shapes, of a program that takes gradients of order 0, 1 or 2."""

    def __init__(self, seed, setting):
        self.seed, self.setting = seed, setting
        self._draw = draw = random.Random(seed)
        normal = np.random.default_rng(seed).normal
        # Other sizes often equal the batch's, so that an axis can be taken for it.
        b = draw.choice([setting.devices, 4, 4, 5, 6, 6])
        t, d = (draw.choice([1, 2, 3, b, b, 2 * b]) for _ in range(2))
        d = setting.model_axis * draw.choice([1, 2, 3]) if setting.model_axis > 1 else d
        later = (draw.choice([2, setting.devices, 6, 7, d]), draw.choice([t, t, 3, 6]))
        self.calls = [
            [tf.constant(normal(size=shape)) for shape in ((size, steps, d), (size, d), (size,))]
            for size, steps in ((b, t), (b, t) if setting.xla and seed % 4 else later, (b, t))
        ]
        rows = draw.choice([max(b, 3), 9])
        shapes = {"w0": (d, draw.choice([d, 3, b])), "w1": (rows, d), "s0": (), "s1": (rows, d)}
        self.initial = {name: normal(size=shape) for name, shape in shapes.items()}
        self.layouts = {name: self._layout(shapes[name]) for name in ("w0", "w1", "s1")}
        self.order = draw.choice([0, 1, 1, 1, 1, 2])
        self.lines = self._valid_lines(draw.randint(4, 9))

    def __str__(self):
        shapes = [tuple(call[0].shape) for call in self.calls[:2]]
        head = f"Seed {self.seed}, {self.setting}, x of {shapes}, gradients of order {self.order}"
        for name, layout in self.layouts.items():
            head += (
                f", {name} {[(s.axis, s.along.name) for s in layout.shardings]}" if layout else ""
            )
        return "\n".join([head, *(f"    {name} = {line}" for name, line in self.lines.items())])

    def fault(self):
        """None if all results and all copies of the variables match, `UNFIT`, or what is wrong."""
        xla, got = self.setting.xla, None
        first, second = (self._traced, _eager) if xla else (_eager, self._traced)
        try:
            want = self._outcome(first, self._state())
        except Exception:
            return UNFIT
        try:
            with mock.patch.object(shards, "SMALLEST", 6), self.setting.scope():
                got = self._outcome(tfmulti.step(jit_compile=xla), self._state())
            found = _difference(want, got)
        except Exception as error:
            found = f"{type(error).__name__}: {' '.join(str(error).split())[-400:]}"
        if not found:
            return None
        try:
            other = self._outcome(second, self._state())
        except Exception:
            return UNFIT
        if xla:  # whose random numbers are its own, so it may rightly differ from eager execution
            return UNFIT if got and not _difference(other, got) else found
        return UNFIT if _difference(want, other) else found

    def shrink(self):
        """Drop the gradients and the lines without which it still fails."""
        order, self.order = self.order, 0
        if order and self.fault() in (None, UNFIT):
            self.order = order
        for name in reversed(list(self.lines)):
            lines = self.lines
            if len(lines) > 1 and name in self._ends():
                self.lines = {other: line for other, line in lines.items() if other != name}
                if self.fault() in (None, UNFIT):
                    self.lines = lines

    def _layout(self, shape):
        """Each axis of the mesh divides a random axis of the variable, if it can."""
        devices, columns = self.setting.devices, self.setting.model_axis
        if columns == 1:
            return None
        grid = Grid.of(np.arange(devices).reshape(-1, columns), ["batch", "model"], "batch")
        free, shardings = self._draw.sample(range(len(shape)), len(shape)), []
        for along in grid.axes:
            fitting = [axis for axis in free if shape[axis] % along.size == 0]
            if fitting and self._draw.random() < (0.4 if along == grid.batch else 0.9):
                free.remove(axis := fitting[0])
                counts = (shape[axis] // along.size,) * along.size
                shardings.append(shards.Sharding(axis, counts, along))
        return shards.VariableLayout(grid, tuple(shardings))

    def _state(self):
        def variable(value, like):
            with shards.laid_out(self.layouts.get(like)):
                return tf.Variable(value, dtype=F)

        made = {name: variable(value, name) for name, value in self.initial.items()}
        with shards.optimizer_state():
            made["momentum"] = variable(np.zeros_like(self.initial["w0"]), "w0")
            made["s1"] = variable(self.initial["s1"], "s1")
        return made | {"rng": tf.random.Generator.from_seed(self.seed)}

    def _valid_lines(self, count):
        draw, lines, names = self._draw, {}, ["w0", "w1", "z", "y", "x"]
        runs = [
            NAMES | self._state() | dict(zip("xyz", call, strict=True)) for call in self.calls[:2]
        ]
        for _ in range(400):
            pair = [draw.choice(names[-3:] if draw.random() < 0.6 else names) for _ in range(2)]
            operands = (f"({name} * 1)" if name[0] == "w" else name for name in pair)
            source = Line(draw, *operands, *(len(runs[0][name].shape) for name in pair)).source()
            if self.setting.xla and any(text in source for text in _NOT_FOR_XLA):
                continue
            try:
                values = [eval(source, run) for run in runs]
                is_fit = all(_is_modest(value.numpy()) for value in values)
            except Exception:
                continue
            if is_fit:
                names.append(f"v{len(lines)}")
                lines[names[-1]] = source
                for run, value in zip(runs, values, strict=True):
                    run[names[-1]] = value
            if len(lines) == count:
                break
        return lines

    def _ends(self):
        used = set(re.findall(r"v\d+", " ".join(self.lines.values())))
        return [name for name in self.lines if name not in used]

    def _function(self, state):
        weights = [state["w0"], state["w1"]]

        def forward(x, y, z):
            run = NAMES | state | {"x": x, "y": y, "z": z}
            for name, source in self.lines.items():
                run[name] = eval(source, run)
            return [run[name] for name in self._ends()]

        def differentiated(function):
            def outputs_and_gradients(x, y, z):
                with tf.GradientTape() as tape:
                    tape.watch(x)
                    outputs = function(x, y, z)
                    dense = (tf.convert_to_tensor(each) for each in outputs if each is not None)
                    loss = tf.add_n([tf.reduce_sum(tf.sin(each)) for each in dense])
                return [*outputs, *tape.gradient(loss, [x, *weights])]

            return outputs_and_gradients

        @tf.autograph.experimental.do_not_convert
        def program(x, y, z):
            function = forward
            for _ in range(self.order):
                function = differentiated(function)
            outputs = function(x, y, z)
            if self.order:
                _descend(state["w1"], outputs.pop())
                _descend(state["w0"], outputs.pop(), state["momentum"])
            return [x if each is None else tf.convert_to_tensor(each) for each in outputs]

        return program

    def _traced(self, function):
        return tf.function(function, jit_compile=self.setting.xla)

    def _outcome(self, wrap, state):
        """The arrays of each result, and of each variable's copies, by name."""
        run, found = wrap(self._function(state)), {}
        for number, call in enumerate(self.calls):
            for place, result in enumerate(run(*call)):
                found[f"result {place} of call {number}"] = [result.numpy()]
        for name, variable in (state | {"rng": state["rng"].state}).items():
            found[name] = [copy.numpy() for copy in _copies(variable)]
        return found


def _copies(variable):
    """A sharded variable whose shards' copies differ gets a second one, which matches nothing."""
    if not hasattr(variable, "shards"):
        return getattr(variable, "values", None) or [variable]
    layout, own = variable.shards.layout, variable.shards.own()
    first = layout.cut(variable.whole())
    is_copied = all(np.allclose(*pair, 1e-12, 1e-12, True) for pair in zip(own, first, strict=True))
    return [variable] if is_copied else [variable, tf.zeros(0)]


def _eager(function):
    return function


def _descend(weight, gradient, momentum=None):
    if isinstance(gradient, tf.IndexedSlices):
        weight.scatter_sub(tf.IndexedSlices(gradient.values * 1e-3, gradient.indices))
    elif gradient is not None:
        if momentum is not None:
            momentum.assign(0.5 * momentum + tf.tanh(gradient))
            gradient = momentum
        weight.assign_sub(0.1 * tf.tanh(gradient))


def _is_modest(array):
    is_small = 0 < array.size < 3000 and array.ndim < 5
    return array.dtype == np.float64 and is_small and np.abs(array).max() < 1e3


def _difference(want, got):
    for name, [expected] in want.items():
        for number, copy in enumerate(got[name]):
            if copy.shape != expected.shape or not np.allclose(copy, expected, 1e-6, 1e-6, True):
                return f"Copy {number} of {name} is wrong."
    return None
