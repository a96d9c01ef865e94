"""One trace of a step, and what each device is given of the tensors that it has captured."""

from collections.abc import Sequence

import tensorflow as tf

from tfmulti.aliases import Function
from tfmulti.compat.graph import tracing
from tfmulti.compat.state import mirrored, sharded, variables
from tfmulti.devices import mirroring
from tfmulti.devices.group import Group, is_on
from tfmulti.errors import Error
from tfmulti.multiworker import agreement, lookups, traces
from tfmulti.partition import traced
from tfmulti.partition.partitioner import Partitioned
from tfmulti.partition.signature import Argument, Signature
from tfmulti.training import sharding
from tfmulti.training.arguments import check_iterators
from tfmulti.training.signatures import Signatures


class TracedStep:
    """One trace of the step, and its partitioned forms."""

    def __init__(
        self, group: Group, name: str, function: Function, specs: Sequence[tf.TypeSpec]
    ) -> None:
        self.name, self.function = name, function
        self.ops = traced.read(function)
        self.held = function.variables  # the graph alone would let them go
        self.partitioned: dict[Signature, Partitioned] = {}
        self._is_late = tracing.has_late_captures(function)
        captured = function.captured_inputs
        if group.workers > 1:
            captured = traces.agree(name, self.ops, captured)
            lookups.agree_on_step(name, function)
            check_iterators(group, name, self.ops)
            agreement.equalize("a step", [v for v in _unsharded_variables(function) if v.trainable])
        owners = [mirrored.owner(tensor) for tensor in captured]
        self.mirrored = [owner for owner in owners if owner is not None]
        self.foreign = _foreign(group, self.mirrored, captured)
        foreign = set(map(id, self.foreign))
        self.sharded = [v for v in map(sharded.owner, captured) if v is not None]
        if any(v.distribute_strategy is not group.strategy for v in self.sharded):
            raise Error(
                f"{name} uses a variable that another scope has sharded. Build its model in this "
                "scope, or call tfmulti.mirror(model) here."
            )
        self.grid = sharding.grid_of(name, self.sharded)
        plain = [variable for variable in self.held if not variables.is_sharded(variable)]
        shapes = {id(variable.handle): variable.shape for variable in plain}
        on_first_device = {
            id(variable.handle)
            for variable in plain
            if not mirroring.stays_on_host(variable) and is_on(variable, group.devices[0])
        }
        self._copies: list[list[tf.Tensor] | None] = []
        arguments = []
        for tensor, owner in zip(captured, owners, strict=True):
            if (divided := sharded.owner(tensor)) is not None:
                arguments.append(_sharded(divided))
                self._copies.append([part.handle for part in divided.shards.parts])
                continue
            copies = None
            if owner is not None and id(owner) not in foreign:
                copies = [copy.handle for copy in variables.copies(owner)]
            elif group.own_memory and tensor.dtype.is_floating and not self._is_late:
                copies = [_on(device, tensor) for device in group.devices]
            is_handle = tensor.dtype in (tf.resource, tf.variant)
            shape = shapes.get(id(tensor), tf.TensorShape(None)) if is_handle else tensor.shape
            fixed = shape.is_fully_defined() and (is_handle or not self._is_late)
            arguments.append(
                Argument(
                    tuple(shape) if fixed else None,
                    by_device=bool(copies),
                    on_first_device=id(tensor) in on_first_device,
                    holds=owner.dtype if owner is not None and copies else None,
                )
            )
            self._copies.append(copies)
        self.signatures = Signatures(specs, arguments)
        self._captures = self._for_each_device(captured)

    def unsharded(self) -> list[tf.Variable]:
        """`held` lacks the variables of which the step takes only the handle."""
        return list(
            {id(v): v for v in (*self.mirrored, *_unsharded_variables(self.function))}.values()
        )

    def captures(self) -> list[tf.Tensor]:
        if self._is_late:
            return self._for_each_device(self.function.captured_inputs)
        return self._captures

    def _for_each_device(self, captured: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        pairs = zip(self._copies, captured, strict=True)
        return [copy for copies, tensor in pairs for copy in copies or [tensor]]


def _foreign(
    group: Group, held: Sequence[tf.Variable], captured: Sequence[tf.Tensor]
) -> list[tf.Variable]:
    """The mirrored variables whose first copy must not stand for each device's own.

    Another scope has mirrored them, or a function that was traced outside writes each copy itself.
    """
    given = set(map(id, captured))
    return [
        variable
        for variable in held
        if variable.distribute_strategy is not group.strategy
        or any(id(copy.handle) in given for copy in variables.copies(variable)[1:])
    ]


def _sharded(variable: sharded.ShardedVariable) -> Argument:
    cuts = variable.shards.layout.shardings
    return Argument(tuple(variable.shape), by_device=True, shardings=cuts, holds=variable.dtype)


def _on(device: str, tensor: tf.Tensor) -> tf.Tensor:
    with tf.device(device):
        return tf.identity(tensor)


def _unsharded_variables(function: Function) -> list[tf.Variable]:
    """A function's unsharded variables, in the order of its captures, as on all workers."""
    by_handle = {id(v.handle): v for v in function.variables if not variables.is_sharded(v)}
    handles = [tensor for tensor in function.captured_inputs if id(tensor) in by_handle]
    return [by_handle[id(h)] if mirrored.owner(h) is None else mirrored.owner(h) for h in handles]
