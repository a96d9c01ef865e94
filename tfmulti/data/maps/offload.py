"""Move the trailing maps of an existing pipeline onto the devices."""

import functools
import inspect
import os

import keras
import tensorflow as tf

from tfmulti.compat import datasets
from tfmulti.data.maps import any_size, device_maps, draws, kernels, layers, programs, vectorize
from tfmulti.data.maps.programs import Program
from tfmulti.log import logger
from tfmulti.partition import mixing
from tfmulti.partition.effects import PYTHON

_BARRIERS = {
    "cache": "a later cache keeps its results, which the devices would compute anew each epoch",
    "shuffle": "a later shuffle reorders its results",
}


class _Stays(Exception):
    """Why a map stays on the host."""


def _name(link: tf.data.Dataset) -> str:
    return layers.name_of(datasets.python_function(datasets.functions(link)[0]))


def _located(link: tf.data.Dataset) -> str:
    """A map's name with the place where its function is written, which tells lambdas apart."""
    function = datasets.python_function(datasets.functions(link)[0])
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    if not inspect.isroutine(function):
        called = function.call if isinstance(function, keras.Layer) else type(function).__call__
        function = inspect.unwrap(called)
    code = getattr(function, "__code__", None)
    place = f" ({os.path.basename(code.co_filename)}:{code.co_firstlineno})" if code else ""
    return f"`{_name(link)}`{place}"


def _obstacle(program: Program) -> str | None:
    ops = programs.operations(program.function.graph)
    if python := sorted({op.type for op in ops} & PYTHON):
        return f"it runs Python ({', '.join(python)})"
    if decoding := sorted(
        {op.type for op in ops if op.type.startswith(("Decode", "Parse", "ReadFile"))}
    ):
        return f"it reads or decodes data ({', '.join(decoding)})"
    if changes := vectorize.effects(program):
        return f"it changes state, which every device would do again ({', '.join(changes)})"
    return None


def _for_slices(link: tf.data.Dataset, per_example: bool) -> Program:
    """The map as a program for a replica's slice. Raises `_Stays` if that could differ."""
    takes = datasets.inputs(link)[0].element_spec
    program = Program.of(datasets.functions(link)[0], takes, _name(link))
    if not device_maps.is_dense(program.takes, program.gives):
        raise _Stays("it takes or gives ragged or sparse tensors")
    program = draws.without_generators(program)
    if reason := _obstacle(program):
        raise _Stays(reason)
    if per_example and not all(part.shape.is_fully_defined() for part in program.arguments):
        raise _Stays("its inputs may differ in shape, so they cannot be batched before it")
    program, loops = vectorize.vectorized(program) if per_example else (_sliceable(program), [])
    program = kernels.widened(program)
    if missing := kernels.missing(program):
        raise _Stays(f"it uses ops that have no GPU kernel ({', '.join(missing)})")
    device_maps.warn_of_loops(program.name, loops)
    return program


def _sliceable(program: Program) -> Program:
    """A program for a batch, once it is shown to give the same examples on any slice."""
    if not all(part.shape.rank for part in tf.nest.flatten((program.takes, program.gives))):
        raise _Stays("what it takes or gives is not known to be a batch")
    flexible = any_size.for_any_size(program)
    if flexible is None:
        raise _Stays("it was traced for one batch size, and a device gets a slice")
    for verdict in mixing.examine(flexible.function):
        if isinstance(verdict, mixing.Mixing):
            raise _Stays(f"it needs the whole batch, since it {verdict.reason}")
        if verdict in (mixing.Verdict.SHARED, mixing.Verdict.DRAWN):
            raise _Stays("one of its results has no entry for each example")
    return flexible


def offload(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Move the pipeline's trailing maps, before or after its `batch`, onto the devices.

    A map stays on the host, with all before it, if moving it could change the result. The
    `tfmulti` logger says what moved, what stayed and why.

    Args:
        dataset: A batched `tf.data` pipeline.

    Returns:
        A dataset that yields the same batches, and that a scope treats as it treats the result of
        `map_on_device`.

    Example:
        >>> import tensorflow as tf, tfmulti
        >>> pipeline = tf.data.Dataset.range(4).map(lambda n: 2 * n).batch(4)
        >>> next(iter(tfmulti.offload(pipeline))).numpy().tolist()
        [0, 2, 4, 6]
    """
    device_maps.require_dataset(dataset, "offload")
    link = source = dataset  # `source` is the input of the earliest map that moves
    passed: list[tf.data.Dataset] = []
    redo: list[tf.data.Dataset] = []  # the other links after that map, the last one first
    moved: list[Program] = []
    names: list[str] = []
    reason = None
    while not (reason or datasets.has_note(link)):  # at a note, tfmulti's own pipeline ends
        kind = datasets.kind(link)
        per_example = "batch" in map(datasets.kind, passed)
        if kind == "map":
            try:
                moved.insert(0, _for_slices(link, per_example))
                names.insert(0, _located(link))
                link = source = datasets.inputs(link)[0]
                redo = list(passed)
            except _Stays as stays:
                reason = str(stays)
        elif kind in device_maps.BLIND or (kind == "batch" and not per_example):
            passed.append(link)
            link = datasets.inputs(link)[0]
        else:
            reason = _BARRIERS.get(kind, f"a later {kind} needs its results")
    _report(names, link, reason)
    if not moved:
        return dataset
    for later in reversed(redo):
        source = datasets.reapply(later, source)
    return device_maps.defer(dataset, source, moved)


def _report(moved: list[str], rest: tf.data.Dataset, reason: str | None) -> None:
    names = ", ".join(moved)
    lines = [f"offload moved {names} to the devices." if moved else "offload moved no map."]
    while not datasets.has_note(rest):
        if datasets.kind(rest) == "map":
            lines.append(f"  {_located(rest)} stayed on the host: {reason}.")
            reason = "a later map stayed"
        if len(datasets.inputs(rest)) != 1:
            break
        (rest,) = datasets.inputs(rest)
    logger.info("%s", "\n".join(lines))
