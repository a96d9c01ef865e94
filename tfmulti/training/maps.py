"""Run a batch's on-device maps, each device on its own slice, before the step."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import tensorflow as tf

from tfmulti.aliases import Nest, Tensor
from tfmulti.compat.graph import tracing
from tfmulti.devices.group import Group
from tfmulti.devices.slices import has_examples
from tfmulti.input import batches, distribution
from tfmulti.input.batches import Batch
from tfmulti.multiworker import peers
from tfmulti.training.signatures import covering


class Maps:
    """The traces of the maps that one step's batches came with."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._calls: dict[Hashable, tuple[list[tf.TypeSpec], tracing.Call]] = {}

    def __call__(self, batch: Batch) -> Batch:
        """The batch after its maps."""
        group = self._group
        is_split = all(batch.divided) and all(batch.device_counts(group))
        if is_split and (mapped := self._side_by_side(self._run(batch, batch.by_device(group)))):
            return dataclasses.replace(mapped, varies=batch.varies)
        # There are too few examples, or the map gives each slice another width.
        [whole] = self._run(batch, [distribution.all_gather(group, batch)])
        if group.workers > 1:
            whole = whole.holding(peers.program().share_tensors("a mapped batch", whole.parts[0]))
        return dataclasses.replace(whole, varies=batch.varies).for_worker(group)

    def _side_by_side(self, slices: Sequence[Batch]) -> Batch | None:
        """One batch of the devices' results, which may have more or fewer examples than before."""

        def describe(each: Batch) -> list[Any]:
            dense = [
                t.shape[1:].as_list()
                for t in each.parts[0]
                if isinstance(t, tf.Tensor) and has_examples(t)
            ]
            return [each.total * all(each.divided), dense]

        seen = list(map(describe, slices))
        if self._group.workers > 1:
            seen = [
                each for own in peers.program().exchange("a mapped batch", seen) for each in own
            ]
        counts, widths = zip(*seen, strict=True)
        if not all(counts) or widths.count(widths[0]) < len(widths):
            return None
        parts = [each.parts[0] for each in slices]
        return dataclasses.replace(slices[0], parts=parts, total=sum(counts), counts=counts)

    def _run(self, batch: Batch, parts: Sequence[Sequence[Tensor]]) -> list[Batch]:
        key = (batch.form.key, batch.transform, len(parts), *(t.dtype for t in parts[0]))
        specs, call = self._calls.get(key, ([], None))
        pairs = (pair for part in parts for pair in zip(specs, part, strict=False))
        if call is None or not all(spec.shape.is_compatible_with(t.shape) for spec, t in pairs):
            given = [[tf.type_spec_from_value(tensor) for tensor in part] for part in parts]
            specs = [
                covering(column) for column in zip(*given, *[specs] * bool(specs), strict=True)
            ]
            call = self._trace(dataclasses.replace(batch, parts=()), [specs] * len(parts))
            self._calls[key] = (specs, call)
        return list(map(batches.of, call(tf.nest.flatten(parts, expand_composites=True))))

    def _trace(self, batch: Batch, specs: Sequence[Sequence[tf.TypeSpec]]) -> tracing.Call:
        group = self._group

        def apply(parts: Sequence[Sequence[Tensor]]) -> list[Nest]:
            assert batch.transform
            results = []
            for index, (device, part) in enumerate(zip(group.devices, parts, strict=False)):
                with tf.device(device):
                    number = group.worker * len(group.devices) + index
                    results.append(batch.transform(batch.form.fill(part), number))
            return results

        return tracing.Call(tf.function(apply, autograph=False).get_concrete_function(specs))
