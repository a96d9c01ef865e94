"""The ops that read or write a sharded variable. Its handle has the layout of its value."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tfmulti.compat.graph import functions
from tfmulti.partition.effects import Effect
from tfmulti.partition.layouts import PARTIAL, REPLICATED, Layout, Site, Split, Value, is_sharded
from tfmulti.partition.nodes import Tensor
from tfmulti.partition.rules import tables
from tfmulti.partition.rules.partitioning import Partitioning
from tfmulti.partition.shapes import inference, sizes
from tfmulti.partition.traced import Function

READ = "ReadVariableOp"
_ELEMENTWISE = ("Assign", "ResourceApply")
_SCATTERS = ("Add", "Div", "Max", "Min", "Mul", "Sub", "Update")
_BY_ROWS = frozenset(f"ResourceScatter{name}" for name in _SCATTERS)


def are_used(site: Site) -> bool:
    return any(map(_is_handle, site.inputs))


def outputs(propagation: Partitioning, site: Site) -> list[Value]:
    """Run an op on the shards if it can, and else on a whole copy of each variable."""
    op, variable = site.op, site.inputs[0]
    if op.type == READ:
        return [variable.snapshot or _read(propagation, site, variable)]
    if op.type == "Identity":
        return [dataclasses.replace(variable, tensor=propagation.add(site, [variable.tensor])[0])]
    if op.type == "VariableShape":
        shape = propagation.builder.constant(variable.shape, op.dtypes[0])
        return [
            Value(shape, (len(variable.shape or ()),), known=shape.node.values[0].astype(object))
        ]
    if op.type == "ResourceGather" and not op.attr("batch_dims"):
        return [look_up(propagation, site)]
    if op.type.startswith(_ELEMENTWISE) and (layouts := _elementwise(site)):
        return _write(propagation, site, layouts)
    if op.type in _BY_ROWS and (done := _scatter(propagation, site)) is not None:
        return done
    return _on_whole_copies(propagation, site)


def before_loop(propagation: Partitioning, site: Site) -> None:
    """Gather once, for all passes, the variables that a loop only reads."""
    if propagation.builder.mesh.in_place:
        return
    for index, variable in enumerate(site.inputs):
        if not _is_handle(variable) or variable.snapshot:
            continue
        if all(_only_reads(body, index) for body in site.op.bodies):
            whole = propagation.convert(_read(propagation, site, variable), REPLICATED, site.op)
            site.inputs[index] = dataclasses.replace(variable, snapshot=whole)


def is_look_up(site: Site, *, in_place: bool) -> bool:
    """Whether a gather should take its rows from a sharded table where that lies."""
    if site.op.type != "GatherV2" or not is_sharded(site.inputs[0].layout):
        return False
    table, rows, axis = site.inputs
    if site.op.attr("batch_dims") or axis.known is None or axis.known.item() != 0:
        return False
    if in_place and table.is_weight:
        return True
    return rows.shape is not None and sizes.elements(rows.shape) < sizes.elements(table.shape[:1])  # type: ignore[index]


def look_up(propagation: Partitioning, site: Site) -> Value:
    """Each device looks up what it has of the whole batch's rows, so the table stays in place."""
    table, rows = site.inputs[:2]
    split, builder = table.layout, propagation.builder
    assert isinstance(split, Split) and table.shape is not None
    if rows.shape is None or split.inner != 1 or table.shape[split.axis] != split.period:
        if table.dtype == tf.resource:
            return _on_whole_copies(propagation, site)[0]
        return propagation.whole(site, inference.output_shapes(site, None))[0]
    shape = (*rows.shape, *table.shape[1:])
    wanted = propagation.convert(rows, REPLICATED, site.op, "shards").tensor
    others = [value.tensor for value in site.inputs[2:]]
    layout: Layout = split.on(len(rows.shape) + split.axis - 1)
    if split.axis:
        [found] = propagation.add(site, [table.tensor, wanted, *others])
    else:
        own, is_own = tables.own_rows(builder, propagation.shapes, wanted, split)
        [found] = propagation.add(site, [table.tensor, own, *others])
        found, layout = tables.masked(builder, found, is_own, len(table.shape) - 1), PARTIAL
    value = propagation.value(found, shape, layout=layout, origin=site)
    by_example = isinstance(rows.layout, Split) and not is_sharded(rows.layout)
    return propagation.convert(value, rows.layout if by_example else REPLICATED, site.op, "shards")


def _is_handle(value: Value) -> bool:
    return value.dtype == tf.resource and isinstance(value.layout, Split)


def _only_reads(body: Function, index: int) -> bool:
    return all(op.effect is Effect.READ for op in body.ops if body.arguments[index] in op.inputs)


def _read(propagation: Partitioning, site: Site, variable: Value) -> Value:
    assert variable.holds is not None
    attrs = functions.to_attrs(READ, dtype=variable.holds)
    fields = propagation.fields(site) | ({} if site.op.type == READ else {"name": ""})
    node = site.block.add(READ, [variable.tensor], [variable.holds], attrs=attrs, **fields)
    return propagation.value(Tensor(node), variable.shape, layout=variable.layout, is_weight=True)


def _elementwise(site: Site) -> list[Layout] | None:
    """For an update whose inputs are scalars, or like variables that are all divided alike."""
    first = site.inputs[0]
    layouts = [REPLICATED if value.shape == () else first.layout for value in site.inputs]
    for value in site.inputs:
        if value.dtype == tf.resource and (value.layout, value.shape) != (
            first.layout,
            first.shape,
        ):
            return None
        if value.shape not in ((), first.shape):
            return None
    is_scalar_value = site.op.type.startswith("Assign") and site.inputs[1].shape == ()
    return None if is_scalar_value else layouts


def _write(propagation: Partitioning, site: Site, layouts: Sequence[Layout]) -> list[Value]:
    pairs = zip(site.inputs, layouts, strict=True)
    propagation.add(site, [propagation.convert(*pair, site.op).tensor for pair in pairs])
    return []


def _scatter(propagation: Partitioning, site: Site) -> list[Value] | None:
    variable, rows, updates = site.inputs
    split = variable.layout
    assert isinstance(split, Split) and variable.shape is not None
    if rows.shape is None or updates.shape is None or len(updates.shape) < len(variable.shape):
        return None
    if split.axis:
        columns = split.on(len(rows.shape) + split.axis - 1)
        if updates.shape[columns.axis :][:1] != (split.period,):
            return None
        return _write(propagation, site, [split, REPLICATED, columns])
    if site.op.type not in ("ResourceScatterAdd", "ResourceScatterSub"):
        return None
    wanted, given = (propagation.convert(v, REPLICATED, site.op).tensor for v in (rows, updates))
    own, is_own = tables.own_rows(propagation.builder, propagation.shapes, wanted, split)
    given = tables.masked(propagation.builder, given, is_own, len(variable.shape) - 1)
    propagation.add(site, [variable.tensor, own, given])
    return []


def _on_whole_copies(propagation: Partitioning, site: Site) -> list[Value]:
    """Gather into new variables, run the op on those, and put back each device's shard."""
    block, convert = site.block, propagation.convert
    copies: dict[Value, Value] = {}
    filled = []
    for variable in dict.fromkeys(filter(_is_handle, site.inputs)):
        whole = convert(
            _read(propagation, dataclasses.replace(site), variable), REPLICATED, site.op
        )
        attrs = functions.anonymous_variable(whole.dtype, variable.shape)
        handle = Tensor(block.add("VarHandleOp", [], [tf.resource], attrs=attrs))
        filled.append(block.add("AssignVariableOp", [handle, whole.tensor], [], attrs=_of(whole)))
        copies[variable] = Value(handle, variable.shape, holds=whole.dtype)
    inputs = [copies.get(value, value) for value in site.inputs]
    on_copies = Site(site.op, inputs, block, [*site.after, *filled])
    made = propagation.computed(on_copies)
    last = next(node for node in reversed(block.nodes) if node.name == site.op.name)
    for variable, copy in () if site.op.effect is Effect.READ else copies.items():
        changed = _read(propagation, dataclasses.replace(site, after=[last]), copy)
        part = convert(changed, variable.layout, site.op).tensor
        fields = {"attrs": _of(changed), "name": site.op.name, "after": [last]}
        last = block.add("AssignVariableOp", [variable.tensor, part], [], **fields)
    return list(made)


def _of(value: Value) -> dict[str, functions.AttrValue]:
    return functions.to_attrs(READ, dtype=value.dtype)
