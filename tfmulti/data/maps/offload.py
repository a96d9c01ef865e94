"""Move the last maps of an existing pipeline into the step."""

import dataclasses
import functools
import inspect
import itertools
import operator
import os
from collections.abc import Callable, Hashable, Sequence

import keras
import tensorflow as tf
from rich.filesize import decimal

from tfmulti.aliases import Function
from tfmulti.compat import datasets
from tfmulti.compat.graph import functions, reading
from tfmulti.compat.state import variables
from tfmulti.data.maps import device_maps, draws, kernels, layers, vectorize
from tfmulti.data.maps.device_maps import DeviceMaps, Stays
from tfmulti.data.maps.programs import MapProgram
from tfmulti.devices.group import Group
from tfmulti.log import logger
from tfmulti.partition.effects import PYTHON

_BARRIERS = {
    "cache": "a later cache keeps its results",
    "shuffle": "a later shuffle reorders its results",
}
_MOST_KEPT = 64  # programs in a `Memory`
# What the `offload` setting moves at most.
_MOST_OPS = 3000  # in a map, of which every GPU gets a copy
_MOST_HELD = 2**22  # bytes of a map's constants and variables, such as an array that it indexes
_MOST_GROWTH = 1.5  # of the bytes that travel, so a crop from 256 to 224 pixels still moves


@dataclasses.dataclass(frozen=True)
class _Move:
    """One map that can move."""

    link: tf.data.Dataset
    program: MapProgram
    loops: Sequence[str]
    later: Sequence[tf.data.Dataset]  # the links after it that are no maps, the last one first


@dataclasses.dataclass(frozen=True)
class Choice:
    """Which of a pipeline's maps move, and why the one before them stays."""

    moves: Sequence[_Move]  # the first one first
    rest: tf.data.Dataset  # the last link that is not looked beyond
    reason: str

    def without(self, count: int, reason: str) -> "Choice":
        """The choice in which so many more maps stay."""
        return Choice(self.moves[count:], self.moves[count - 1].link, reason) if count else self

    def applied(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """`dataset`, with a note of the maps that move."""
        if not self.moves:
            return dataset
        (source,) = datasets.inputs(self.moves[0].link)
        if "repeat" in map(datasets.kind, self.moves[0].later) and _ends_in_shuffle(source):
            source = source.take(2**62)  # or tf.data would fuse the two, and shuffle otherwise
        for later in reversed(self.moves[0].later):
            source = datasets.reapply(later, source)
        return device_maps.defer(dataset, source, [move.program for move in self.moves])

    def stayed(self) -> list[tf.data.Dataset]:
        """The maps that stay, the last one first."""
        found, link = [], self.rest
        while not datasets.has_note(link):
            found += [link] if datasets.kind(link) == "map" else []
            if len(datasets.inputs(link)) != 1:
                break
            (link,) = datasets.inputs(link)
        return found

    @property
    def names(self) -> str:
        return ", ".join(located(move.link) for move in self.moves)

    def report(self) -> str:
        text = (
            f"offload moved {self.names} to the devices." if self.moves else "offload moved no map."
        )
        if stayed := self.stayed():
            earlier = ", with the maps before it" if stayed[1:] else ""
            text += f" {located(stayed[0])} stayed on the host{earlier}: {self.reason}."
        return text


def _ends_in_shuffle(dataset: tf.data.Dataset) -> bool:
    is_finite = dataset.cardinality() != tf.data.INFINITE_CARDINALITY
    while datasets.kind(dataset) in device_maps.BLIND and not datasets.has_note(dataset):
        (dataset,) = datasets.inputs(dataset)
    return bool(is_finite) and datasets.kind(dataset) == "shuffle"


class Memory:
    """What one model or step has been given. Equal maps share a trace, in whichever dataset."""

    def __init__(self) -> None:
        self.programs: dict[Hashable, tuple[MapProgram, MapProgram, list[str]]] = {}
        self.maps: dict[Hashable, DeviceMaps] = {}
        self.reports: set[str] = set()


def _function(link: tf.data.Dataset) -> Callable[..., object]:
    function = datasets.python_function(datasets.functions(link)[0])
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    if inspect.isroutine(function):
        return function
    called = function.call if isinstance(function, keras.Layer) else type(function).__call__
    return inspect.unwrap(called)  # type: ignore[no-any-return]


def located(link: tf.data.Dataset) -> str:
    """A map's name with the place where its function is written, which tells lambdas apart."""
    name = layers.label(datasets.python_function(datasets.functions(link)[0]))
    code = getattr(_function(link), "__code__", None)
    place = f" ({os.path.basename(code.co_filename)}:{code.co_firstlineno})" if code else ""
    return f"`{name}`{place}"


def is_users(link: tf.data.Dataset) -> bool:
    """Whether the program asked for this map, and not a function such as a library's reader."""
    given = datasets.python_function(datasets.functions(link)[0])
    module = str(getattr(_function(link), "__module__", ""))
    libraries = ("keras.", "tensorflow.", "tensorflow_datasets.", "tfmulti.")
    return isinstance(given, keras.Layer) or not module.startswith(libraries)


def _refuse_obstacles(program: MapProgram) -> None:
    types = {op.type for op in reading.operations(program.function.graph)}
    if python := sorted(types & PYTHON):
        raise Stays(f"it runs Python ({', '.join(python)})")
    if decoding := sorted(
        kind for kind in types if kind.startswith(("Decode", "Parse", "ReadFile"))
    ):
        raise Stays(f"it reads or decodes data ({', '.join(decoding)})")
    if changes := vectorize.effects(draws.for_each_example(program)):
        raise Stays(f"it changes state ({', '.join(changes)})")
    held = (copy for variable in program.variables for copy in variables.copies(variable))
    handles = {id(copy.handle) for copy in held}
    resources = (
        t for t in program.function.captured_inputs if t.dtype in (tf.resource, tf.variant)
    )
    if any(id(resource) not in handles for resource in resources):
        raise Stays("it uses a look-up table or another resource of the host")


def _movable(
    link: tf.data.Dataset, per_example: bool, memory: Memory
) -> tuple[MapProgram, list[str]]:
    """The map as a program for the step. Raises `Stays` if that could give other batches."""
    takes, (traced,) = datasets.inputs(link)[0].element_spec, datasets.functions(link)
    device_maps.require_dense(takes, traced.output_structure)
    if per_example and not all(part.shape.is_fully_defined() for part in tf.nest.flatten(takes)):
        raise Stays("its inputs may differ in shape, so they cannot be batched before it")
    if any(map(_is_compiled, traced.function.graph.get_operations())):
        raise Stays("it is compiled with XLA by itself")
    given = MapProgram.of(traced, takes)
    if any(
        variables.is_retired(variable) or variables.is_sharded(variable)
        for variable in given.variables
    ):
        raise Stays("it uses a variable that the scope has sharded or replaced")
    key = (given.key, per_example)
    if key not in memory.programs:
        _refuse_obstacles(given)
        program, loops = device_maps.for_step(given, per_example=per_example)
        if missing := kernels.missing(program):
            raise Stays(f"it uses ops that have no GPU kernel ({', '.join(missing)})")
        if len(memory.programs) >= _MOST_KEPT:
            memory.programs.clear()
        memory.programs[key] = given, program, loops
    return memory.programs[key][1:]


def _is_compiled(op: tf.Operation) -> bool:
    return op.type in reading.CALLS and bool(op.node_def.attr[functions.MUST_COMPILE].b)


def _possible(dataset: tf.data.Dataset, memory: Memory, *, bulky: bool) -> Choice:
    """All the maps that can move, with or without the `bulky` ones, which are slow to examine."""
    link, passed = dataset, list[tf.data.Dataset]()
    moves: list[_Move] = []
    while not datasets.has_note(link):  # at a note, tfmulti's own pipeline ends
        kind, kinds = datasets.kind(link), list(map(datasets.kind, passed))
        if kind == "map":
            function = datasets.functions(link)[0].function
            if not bulky and (reason := _bulk(function, function.graph.get_operations())):
                return Choice(moves, link, reason)
            try:
                program, loops = _movable(link, "batch" in kinds, memory)
            except Stays as stays:
                return Choice(moves, link, str(stays))
            except Exception as error:  # whatever it is, the host can still run the map
                logger.debug("%s cannot be rewritten.", located(link), exc_info=True)
                return Choice(moves, link, f"tfmulti cannot rewrite it ({type(error).__name__})")
            if "skip" in kinds and device_maps.counts_batches(program):
                return Choice(moves, link, "it also draws for the batches that are skipped")
            moves.insert(0, _Move(link, program, loops, tuple(passed)))
        elif kind in device_maps.BLIND or (kind == "batch" and "batch" not in kinds):
            passed.append(link)
        else:
            return Choice(moves, link, _BARRIERS.get(kind, f"a later {kind} needs its results"))
        (link,) = datasets.inputs(link)
    return Choice(moves, link, "")


def _bytes(spec: tf.TensorSpec) -> int:
    """Half precision counts as single, since a map that only rounds gains all the same."""
    size = max(spec.dtype.size, 4) if spec.dtype.is_floating else spec.dtype.size
    return int(spec.shape.num_elements() * size)


def _shrinkage(program: MapProgram) -> float:
    """The bytes that it takes for each byte that it gives."""
    takes, gives = device_maps.some_batch(program), device_maps.some_results(program)
    return sum(map(_bytes, takes)) / max(sum(map(_bytes, gives)), 1)


def _bulk(function: Function, ops: Sequence[tf.Operation]) -> str | None:
    """Why a function is too large for every device to get a copy."""
    if len(ops) > _MOST_OPS:
        return f"its {len(ops):,} ops would take long to start on every device"
    held = [op.outputs[0] for op in ops if op.type == "Const"]
    held += [tensor for tensor in function.captured_inputs if tensor.dtype != tf.resource]
    size = sum((t.shape.num_elements() or 0) * t.dtype.size for t in [*held, *function.variables])
    return f"every device would need its {decimal(size)} of data" if size > _MOST_HELD else None


def _cost(move: _Move) -> str | None:
    """Why a map would cost more on the devices than it saves, whichever others move."""
    ops = reading.operations(move.program.function.graph)
    if move.loops or any(op.type in reading.WHILES for op in ops):
        return "it loops, so the host would launch its ops one example at a time"
    return _bulk(move.program.function, ops)


def _unfit_start(program: MapProgram) -> str | None:
    """Why the data should not travel as this program takes it."""
    batch = device_maps.some_batch(program)
    if not all(spec.dtype.is_numeric or spec.dtype.is_bool for spec in batch):
        return "it takes text, which stays on the host"
    if max(batch, key=_bytes).dtype == tf.int32:
        return "it works on int32, which TensorFlow computes on the host"
    return None


def _worthwhile(choice: Choice) -> Choice:
    """Without the maps that cannot gain. Nothing but the pipeline decides that."""
    for count in range(len(choice.moves), 0, -1):
        if reason := _cost(choice.moves[count - 1]):
            choice = choice.without(count, reason)
            break
    while choice.moves:
        chain = [move.program for move in choice.moves]
        growth = max(itertools.accumulate(map(_shrinkage, chain), operator.mul))
        shrinks = "it shrinks the data, so more would travel" if growth > _MOST_GROWTH else None
        if not (reason := _unfit_start(chain[0]) or shrinks):
            break
        choice = choice.without(1, reason)
    graphs = (move.program.function.graph for move in choice.moves)
    if all(op.type == "Identity" for graph in graphs for op in reading.needed(graph)):
        return choice.without(len(choice.moves), "it computes nothing")
    return choice


def by_default(dataset: tf.data.Dataset, memory: Memory) -> Choice:
    """What the `offload` setting would move."""
    return _worthwhile(_possible(dataset, memory, bulky=False))


def is_on(group: Group) -> bool:
    """Whether maps move by themselves. The rehearsal counts as GPUs."""
    asked = group.settings.offload
    on_gpus = group.has_gpus or group.settings.rehearse
    return on_gpus and group.replicas > 1 if asked == "auto" else asked


def offload(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Move the pipeline's last maps, before or after its `batch`, onto the devices.

    On several GPUs that happens by itself. This moves them on any device, and also where they may
    gain nothing. A map stays on the host, with all before it, if moving it could change the result.
    The `tfmulti` logger says what moved, what stayed and why.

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
    choice = _possible(dataset, Memory(), bulky=True)
    for move in choice.moves:
        device_maps.warn_of_loops(located(move.link), move.loops)
    logger.info("%s", choice.report())
    return choice.applied(dataset)
