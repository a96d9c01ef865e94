"""Maps that run as the first ops of the step, which the devices divide like all others."""

import dataclasses
import functools
import weakref
from collections.abc import Sequence

import tensorflow as tf

from tfmulti.aliases import Function, Nest
from tfmulti.compat import datasets
from tfmulti.compat.graph import reading
from tfmulti.data.maps import draws, kernels, layers, vectorize
from tfmulti.data.maps.programs import MapProgram, Replay
from tfmulti.errors import Error
from tfmulti.log import logger

# Links that never look inside an element, so a map means the same before and after them.
BLIND = frozenset({"prefetch", "options", "take", "skip", "repeat", "assertcardinality"})
# Stand-ins for the sizes that a dataset leaves open. A map for special sizes fails on primes.
_SOME_EXAMPLES, _SOME_LENGTH = 23, 1021

_results: weakref.WeakKeyDictionary[MapProgram, list[tf.TensorSpec]] = weakref.WeakKeyDictionary()


class Stays(Exception):
    """Why a map stays on the host."""


class DeviceMaps:
    """Applies programs, one after another, to a whole batch."""

    def __init__(self, chain: Sequence[MapProgram]) -> None:
        self.chain = tuple(chain)
        self.key = tuple(program.key for program in chain)
        self._stream = draws.new_stream(chain)
        # The variables in which the user's layers and generators keep their seeds.
        self.generators = list({id(v): v for p in chain for v in draws.generators(p)}.values())
        self.seeds = [*self.generators, *([] if self._stream is None else [self._stream])]

    def __call__(self, element: Nest) -> Nest:
        tensors = datasets.to_tensors(self.chain[0].takes, element)
        play = self._function if tf.executing_eagerly() else self._play
        return datasets.from_tensors(self.chain[-1].gives, play(*tensors))

    @functools.cached_property
    def _function(self) -> Function:
        function = tf.function(self._play, autograph=False)
        return function.get_concrete_function(*self.chain[0].arguments)

    def _play(self, *given: tf.Tensor) -> list[tf.Tensor]:
        drawing, tensors = draws.Drawing(self._stream), list(given)
        for program in self.chain:
            examples = tensors[0].shape[:1]
            tensors = drawing.play(program, tensors)
            for tensor in tensors if program.per_example else ():
                tensor.set_shape(examples.concatenate(tensor.shape[1:]))
        drawing.finish()
        return tensors


@dataclasses.dataclass(frozen=True)
class _Deferred:
    """The note on a dataset that equals `source` with `maps` applied."""

    source: tf.data.Dataset
    maps: DeviceMaps


def detach(dataset: tf.data.Dataset) -> tuple[tf.data.Dataset, DeviceMaps | None]:
    """The dataset without its on-device maps, and a function that applies them to an element."""
    found = datasets.find_note(dataset, _Deferred, BLIND)
    if found is None:
        return dataset, None
    deferred, redo = found
    source = redo(deferred.source)
    if any(map(counts_batches, deferred.maps.chain)) and _skips(source) > _skips(deferred.source):
        return dataset, None
    return source, deferred.maps


def counts_batches(program: MapProgram) -> bool:
    """Whether its draws for a batch depend on how many came before, even if those were skipped."""
    return not program.per_example and bool(draws.generators(program))


def _skips(dataset: tf.data.Dataset) -> int:
    return sum(datasets.kind(node) == "skip" for node in datasets.walk(dataset))


def defer(
    whole: tf.data.Dataset, source: tf.data.Dataset, chain: Sequence[MapProgram]
) -> tf.data.Dataset:
    """`whole`, with a note that the step may instead read `source` and apply `chain`."""
    source, earlier = detach(source)
    maps = DeviceMaps([*(earlier.chain if earlier else ()), *chain])
    return datasets.with_note(whole, _Deferred(source, maps))


def for_step(program: MapProgram, *, per_example: bool) -> tuple[MapProgram, list[str]]:
    """The program for a whole batch on a GPU, and the ops for whose sake it loops over examples."""
    program, loops = vectorize.vectorized(program) if per_example else (program, [])
    program = kernels.widened(program)
    some_results(program)
    return program, loops


def some_batch(program: MapProgram) -> list[tf.TensorSpec]:
    """The tensors that a program for a batch takes, with a size wherever it would take any."""

    def sized(shape: tf.TensorShape) -> list[int]:
        some = [_SOME_EXAMPLES, *[_SOME_LENGTH] * len(shape)]
        return [other if size is None else size for size, other in zip(shape, some, strict=False)]

    return [tf.TensorSpec(sized(argument.shape), argument.dtype) for argument in program.arguments]


def some_results(program: MapProgram) -> list[tf.TensorSpec]:
    """For `some_batch`. A step must know their shapes, as it does for a batch from the host."""
    if program not in _results:
        _results[program] = _inferred(program)
    return _results[program]


def _inferred(program: MapProgram) -> list[tf.TensorSpec]:
    if any(argument.shape.rank is None for argument in program.arguments):
        raise Stays("the ranks of its inputs are not known")
    try:
        function = tf.compat.v1.wrap_function(
            lambda *tensors: program.play(Replay(), tensors), some_batch(program)
        )
    except ValueError:
        raise Stays("it takes only some of the shapes that its dataset allows") from None
    shapes = [output.shape for output in function.outputs]
    if program.per_example:
        examples = some_batch(program)[0].shape[:1]
        shapes = [examples.concatenate(shape[1:]) for shape in shapes]
    if not all(shape.is_fully_defined() for shape in shapes):
        raise Stays("the shapes of its results are not known before it runs")
    return [tf.TensorSpec(s, t.dtype) for s, t in zip(shapes, function.outputs, strict=True)]


def require_dense(*specs: Nest) -> None:
    if not all(isinstance(part, tf.TensorSpec) for part in tf.nest.flatten(specs)):
        raise Stays("it takes or gives more than dense tensors")


def warn_of_loops(name: str, loops: Sequence[str]) -> None:
    if loops:
        logger.warning(
            "%s cannot be vectorized, so it falls back to a loop over the examples for %s. A "
            "function written for a whole batch may be much faster.",
            name,
            ", ".join(loops),
        )


def require_dataset(dataset: object, caller: str) -> None:
    if not isinstance(dataset, tf.data.Dataset):
        raise Error(
            f"{caller} takes a tf.data.Dataset, but got {type(dataset).__name__}.\n"
            "Make one with tfmulti.dataset(source, batch_size=...)."
        )


def map_on_device(
    dataset: tf.data.Dataset, fn: layers.Map, *, per_example: bool = False
) -> tf.data.Dataset:
    """`dataset.map(fn)`, which under a scope runs on the devices, as the first ops of the step.

    Args:
        dataset: A batched dataset.
        fn: A function, a Keras preprocessing layer, or a list of them.
        per_example: Whether `fn` is written for one example. It is then vectorized.

    Returns:
        A dataset of preprocessed batches, however it is used.

    Example:
        >>> import tensorflow as tf, tfmulti
        >>> batches = tf.data.Dataset.range(4).batch(4)
        >>> doubled = tfmulti.map_on_device(batches, lambda x: 2 * x)
        >>> next(iter(doubled)).numpy().tolist()
        [0, 2, 4, 6]
    """
    require_dataset(dataset, "map_on_device")
    try:
        examples = datasets.example_spec(dataset.element_spec)
    except ValueError:
        raise Error(
            f"map_on_device takes a batched dataset, but its elements are {dataset.element_spec}.\n"
            "Call .batch(batch_size) first, and pass per_example=True if `fn` takes one example."
        ) from None
    takes, name = examples if per_example else dataset.element_spec, layers.name_of(fn)
    traced = datasets.trace(layers.as_function(fn, per_example), takes)
    try:
        require_dense(takes, traced.output_structure)
    except Stays as stays:
        if not per_example:
            return _stays(dataset.map(layers.as_function(fn, per_example)), name, stays)
        raise Error(
            "per_example=True takes dense tensors, not ragged or sparse ones.\n"
            f"Write `{name}` for a whole batch, or map it before .batch()."
        ) from None
    given = MapProgram.of(traced, takes)
    whole = _on_host(dataset, given, per_example)
    try:
        program, loops = for_step(given, per_example=per_example)
    except Stays as stays:
        return _stays(whole, name, stays)
    warn_of_loops(f"`{name}`", loops)
    if missing := kernels.missing(program):
        logger.warning(
            "`%s` uses ops that have no GPU kernel: %s. Each sends its data back to the CPU, so "
            "do that part in an ordinary map.",
            name,
            ", ".join(missing),
        )
    return defer(whole, dataset, [program])


def _stays(mapped: tf.data.Dataset, name: str, reason: Stays) -> tf.data.Dataset:
    logger.warning("`%s` stays on the host, because %s.", name, reason)
    return mapped


def _on_host(dataset: tf.data.Dataset, program: MapProgram, per_example: bool) -> tf.data.Dataset:
    """The ordinary map that runs when nothing detaches it."""
    gives = datasets.batch_spec(program.gives) if per_example else program.gives

    @tf.autograph.experimental.do_not_convert
    def mapped(*parts: Nest) -> Nest:
        element = parts if type(dataset.element_spec) is tuple else parts[0]
        tensors = datasets.to_tensors(dataset.element_spec, element)
        if per_example:
            return datasets.from_tensors(gives, vectorize.looped(program, tensors))
        return datasets.from_tensors(gives, program.play(Replay(), tensors))

    # Parallel calls would race for a generator's seed, and could draw the same numbers.
    is_random = any(map(draws.is_draw, reading.operations(program.function.graph)))
    calls = None if program.variables or is_random else tf.data.AUTOTUNE
    return dataset.map(mapped, num_parallel_calls=calls)
