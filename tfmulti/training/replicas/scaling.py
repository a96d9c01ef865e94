"""Note where the program reads the number of replicas, and check each step against that."""

import contextlib
import dataclasses
import linecache
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from traceback import FrameSummary

import numpy as np
import tensorflow as tf

from tfmulti.aliases import Function
from tfmulti.compat.graph import origins, reading
from tfmulti.errors import Error
from tfmulti.partition import traced
from tfmulti.training.replicas import lines, terms
from tfmulti.training.replicas.assignments import Line
from tfmulti.training.replicas.lines import Divisions
from tfmulti.training.replicas.terms import Facts, Operation

_KERAS_MEAN = Line("", 0)  # stands for the lines where Keras divides a loss by its examples


@dataclasses.dataclass
class _Reads:
    """Where the program has read `num_replicas_in_sync`. It may keep the number until it ends."""

    outside: set[Line] = dataclasses.field(default_factory=set)
    inside: set[Line] = dataclasses.field(default_factory=set)  # a step
    packages: set[str] = dataclasses.field(default_factory=set)


_reads = _Reads()


def note_read(module: str, *, in_step: bool) -> None:
    """The calling line, which is in `module`, reads the number."""
    if line := calling_line():
        (_reads.inside if in_step else _reads.outside).add(line)
        _reads.packages.add(module.partition(".")[0])


def calling_line() -> Line | None:
    return _line(origins.stack())


def refusal(line: Line | None) -> Error:
    """The error for a step that computes with the number on this line."""
    where = f" at {line.file}:{line.number}" if line else ""
    code = f"    {linecache.getline(*line).strip()}\n" if line else ""
    return Error(
        f"The step computes with num_replicas_in_sync, or with a number made from it,{where}\n"
        f"{code}That suits MirroredStrategy. Under tfmulti a step is written for one device and "
        "sees the whole batch, so remove the division by the number of replicas. "
        "tf.nn.compute_average_loss(losses) is right both here and under MirroredStrategy."
    )


def check(function: Function) -> None:
    """Refuse a traced step that the number would make learn something else than it was meant to."""
    if divisions := _divisions():
        step = traced.read(function)
        count = len(function.inputs) - len(function.captured_inputs)
        given = [terms.EXAMPLES if i < count else Facts() for i in range(len(step.arguments))]
        _follow(step, given, divisions)


def checking(refuse: Callable[[Error], None]) -> contextlib.AbstractContextManager[None]:
    """`check` for a step that runs eagerly in this block."""
    if not (divisions := _divisions()):
        return contextlib.nullcontext()
    known: dict[int | None, Facts] = {}

    def facts_of(value: object) -> Facts:
        is_data = isinstance(value, tf.Tensor) and value.shape.rank and value.dtype.is_floating
        return known.get(origins.serial(value), terms.EXAMPLES if is_data else Facts())

    def see(kind: str, inputs: Sequence[object], outputs: Sequence[tf.Tensor]) -> None:
        if not outputs:
            return
        frames, first = origins.stack(), outputs[0]
        op = Operation(
            kind,
            list(map(facts_of, inputs)),
            first.shape.rank == 0,
            first.dtype.is_floating,
            lambda: _line(frames),
            lambda: np.ravel(inputs[1:]).tolist(),  # type: ignore[arg-type]
        )
        facts = terms.WEIGHT if origins.is_backward(frames) else terms.result(op, divisions)
        known.update(dict.fromkeys(map(origins.serial, outputs), facts))
        if line := terms.wrong_line(facts, divisions):
            refuse(refusal(line))

    return origins.watching(see)


def _follow(
    function: traced.Function, arguments: Sequence[Facts], divisions: Divisions
) -> list[Facts]:
    """The facts of the function's results."""
    known = dict(zip(function.arguments, arguments, strict=True))
    for op in function.ops:
        inputs = [known[operand] for operand in op.inputs]
        if reading.BACKWARD.search(op.name):
            outputs = [terms.WEIGHT] * len(op.dtypes)
        elif op.bodies:
            bodies, given = (op.bodies[1:], inputs) if op.is_loop else (op.bodies, inputs[1:])
            results = (_follow(body, given, divisions) for body in bodies)
            outputs = list(map(terms.either, zip(*results, strict=True)))
        elif op.dtypes:
            outputs = [terms.result(_operation(op, inputs), divisions)] * len(op.dtypes)
        else:
            continue
        for position, facts in enumerate(outputs):
            known[traced.Output(op, position)] = facts
            if line := terms.wrong_line(facts, divisions):
                raise refusal(line)
    return [known[result] for result in function.results]


def _operation(op: traced.Op, inputs: Sequence[Facts]) -> Operation:
    def axes() -> list[int]:
        given = [
            operand.op.attr("value") for operand in op.inputs[1:] if operand.op.type == "Const"
        ]
        return [int(axis) for value in given for axis in tf.make_ndarray(value).flat]

    def line() -> Line | None:
        return _line(op.source.traceback or ()) if op.source else None

    is_number = bool(op.shapes) and op.shapes[0] == ()
    return Operation(op.type, inputs, is_number, op.dtypes[0].is_floating, line, axes)


def _line(frames: Iterable[FrameSummary]) -> Line | None:
    if (frame := origins.author(frames)) is None:
        return None
    return (
        _KERAS_MEAN if origins.is_loss_reduction(frame) else Line(frame.filename, frame.lineno or 0)
    )


def _divisions() -> Divisions:
    if not (_reads.outside or _reads.inside):
        return Divisions()
    modules = tuple((file, "".join(linecache.getlines(file))) for file in sorted(_files()))
    found = lines.divisions(modules, frozenset(_reads.outside), frozenset(_reads.inside))
    return dataclasses.replace(found, by_examples=found.by_examples | {_KERAS_MEAN})


def _files() -> set[str]:
    """The program's own modules and notebook cells, and the packages that read the number."""
    libraries = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    installed = tuple(folder + os.sep for folder in libraries)
    files = {line.file for line in _reads.outside | _reads.inside}
    for name, module in list(sys.modules.items()):
        package, file = name.partition(".")[0], str(getattr(module, "__dict__", {}).get("__file__"))
        is_source = file.endswith(".py") and package != "tfmulti" and not origins.is_generated(file)
        if is_source and (package in _reads.packages or not file.startswith(installed)):
            files.add(file)
    # A cell is cached as (size, time of change, lines, name), and has no such time.
    cells = {file for file, entry in list(linecache.cache.items()) if entry[1:2] == (None,)}
    return files | cells
