"""Maps that run inside the step, on each replica's slice and device."""

import collections
import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tfmulti.aliases import Function, Nest
from tfmulti.compat import datasets
from tfmulti.data.maps import draws, kernels, layers, programs, vectorize
from tfmulti.data.maps.programs import Program, Replay
from tfmulti.errors import Error
from tfmulti.log import logger

# Links that never look inside an element, so a map means the same before and after them.
BLIND = frozenset({"prefetch", "options", "take", "skip", "repeat", "assertcardinality"})


class DeviceMaps:
    """Applies programs, one after another, to a replica's slice."""

    def __init__(self, chain: Sequence[Program]) -> None:
        self.chain = tuple(chain)
        self._traces: collections.Counter[int] = collections.Counter()
        self._eager: dict[int, Function] = {}

    def __call__(self, element: Nest, replica: int = 0) -> Nest:
        first, last = self.chain[0], self.chain[-1]
        tensors = datasets.to_tensors(first.takes, element)
        if not tf.executing_eagerly():
            return datasets.from_tensors(last.gives, self._play(replica, tensors))
        if replica not in self._eager:
            function = tf.function(lambda *tensors: self._play(replica, tensors), autograph=False)
            self._eager[replica] = function.get_concrete_function(*first.arguments)
        return datasets.from_tensors(last.gives, self._eager[replica](*tensors))

    def _play(self, replica: int, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        # A random op starts its stream again in each new graph, so each graph gets its own.
        self._traces[replica] += 1
        replay = draws.Reseeded(replica, self._traces[replica])
        with tf.name_scope("map_on_device"):
            for program in self.chain:
                tensors = program.play(replay, tensors)
        return list(tensors)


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
    return redo(deferred.source), deferred.maps


def defer(
    whole: tf.data.Dataset, source: tf.data.Dataset, chain: Sequence[Program]
) -> tf.data.Dataset:
    """`whole`, with a note that the step may instead read `source` and apply `chain`."""
    source, earlier = detach(source)
    maps = DeviceMaps([*(earlier.chain if earlier else ()), *chain])
    return datasets.with_note(whole, _Deferred(source, maps))


def warn_of_loops(name: str, loops: Sequence[str]) -> None:
    if loops:
        logger.warning(
            "`%s` cannot be fully vectorized, so it falls back to a loop over the examples for %s. "
            "A function written for a whole batch may be much faster.",
            name,
            ", ".join(loops),
        )


def is_dense(*specs: Nest) -> bool:
    return all(isinstance(part, tf.TensorSpec) for part in tf.nest.flatten(specs))


def require_dataset(dataset: object, caller: str) -> None:
    if not isinstance(dataset, tf.data.Dataset):
        raise Error(
            f"{caller} takes a tf.data.Dataset, but got {type(dataset).__name__}.\n"
            "Make one with tfmulti.dataset(source, batch_size=...)."
        )


def _trace(fn: layers.Map, spec: Nest, per_example: bool) -> Program:
    traced = datasets.trace(layers.as_function(fn, per_example), spec)
    return Program.of(traced, spec, layers.name_of(fn))


def _trace_for_slices(fn: layers.Map, examples: Nest) -> Program | None:
    """The program for a batch of any size, or None if `fn` does not give one."""
    try:
        program = _trace(fn, datasets.batch_spec(examples), per_example=False)
    except (TypeError, ValueError):  # it may use `x.shape[0]`, which a slice does not have
        return None
    results = [part.shape for part in tf.nest.flatten(program.gives) if is_dense(part)]
    return (
        None
        if any(shape.rank == 0 or shape[:1].is_fully_defined() for shape in results)
        else program
    )


def map_on_device(
    dataset: tf.data.Dataset, fn: layers.Map, *, per_example: bool = False
) -> tf.data.Dataset:
    """`dataset.map(fn)`, which under a scope runs on each device, for its slice of the batch.

    Args:
        dataset: A batched dataset.
        fn: A function, a Keras preprocessing layer, or a list of them. One that mixes examples
            mixes them within its slice.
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
    traced = _trace(fn, examples, per_example) if per_example else _trace_for_slices(fn, examples)
    if traced is None:
        whole = dataset.map(layers.as_function(fn, per_example))  # raises if `fn` is at fault
        logger.warning(
            "`%s` stays on the host, because a device gets a slice and its results do not follow "
            "the number of examples. In place of a fixed batch size, use tf.shape(x)[0].",
            layers.name_of(fn),
        )
        return whole
    if per_example and not is_dense(traced.takes, traced.gives):
        raise Error(
            "per_example=True takes dense tensors, not ragged or sparse ones.\n"
            f"Write `{traced.name}` for a whole batch, or map it before .batch()."
        )
    program = draws.without_generators(traced)
    if per_example:
        program, loops = vectorize.vectorized(program)
        warn_of_loops(program.name, loops)
    program = kernels.widened(program)
    if missing := kernels.missing(program):
        logger.warning(
            "`%s` uses ops that have no GPU kernel: %s. Each sends its data back to the CPU, so "
            "do that part in an ordinary map.",
            program.name,
            ", ".join(missing),
        )
    return defer(_on_host(dataset, traced, per_example), dataset, [program])


def _on_host(dataset: tf.data.Dataset, program: Program, per_example: bool) -> tf.data.Dataset:
    """The ordinary map that runs when nothing detaches it."""

    @tf.autograph.experimental.do_not_convert
    def mapped(*parts: Nest) -> Nest:
        element = parts if type(dataset.element_spec) is tuple else parts[0]
        tensors = datasets.to_tensors(dataset.element_spec, element)
        if per_example:
            gives = datasets.batch_spec(program.gives)
            return datasets.from_tensors(gives, vectorize.looped(program, tensors))
        if dataset.element_spec == program.takes:
            return datasets.from_tensors(program.gives, program.function(*tensors))
        # Playing it again carries a fixed batch size through to the result.
        return datasets.from_tensors(program.gives, program.play(Replay(), tensors))

    # Parallel calls would race for a generator's seed, and could draw the same numbers.
    calls = None if program.function.graph.variables or _draws(program) else tf.data.AUTOTUNE
    return dataset.map(mapped, num_parallel_calls=calls)


def _draws(program: Program) -> bool:
    return any(map(draws.is_draw, programs.operations(program.function.graph)))
