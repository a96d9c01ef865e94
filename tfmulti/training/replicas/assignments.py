"""A program's source as assignments: which expression may end up under which name."""

import ast
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

# A name and its owner, which is a function for a local name and one of these for the others.
Key: TypeAlias = tuple[object, str]
GLOBAL, FIELD, RESULT = "global", "attribute or dict key", "result of a function"

_Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Line(NamedTuple):
    file: str
    number: int


@dataclasses.dataclass(frozen=True, eq=False)
class Place:
    """The statement around an expression, and the functions around that, the innermost first."""

    file: str
    numbers: range = range(0)
    functions: tuple[_Function, ...] = ()

    @property
    def lines(self) -> set[Line]:
        return {Line(self.file, number) for number in self.numbers}

    def keys(self, node: ast.expr) -> list[Key]:
        """Where the value of `node` may be kept. An assignment to it goes to the first."""
        match node:
            case ast.Name(name):
                return [(next((f for f in self.functions if name in _locals(f)), GLOBAL), name)]
            case ast.Attribute(ast.Name("self"), name):
                return [(FIELD, name)]
            case ast.Attribute(_, name):  # which may be a module's
                return [(FIELD, name), (GLOBAL, name)]
            case ast.Subscript(_, ast.Constant(str(name))):
                return [(FIELD, name)]
            case ast.Subscript(sequence):
                return self.keys(sequence)
            case ast.Call(ast.Name("getattr"), [_, ast.Constant(str(name)), *_]):
                return [(FIELD, name)]
            case ast.Call(ast.Attribute(_, "get"), [ast.Constant(str(name)), *_]):
                return [(FIELD, name)]
            case ast.Call():
                return [(RESULT, callee(node))]
        return []


class Assignment(NamedTuple):
    target: Key
    value: ast.expr
    place: Place


@dataclasses.dataclass
class Module:
    """What one file assigns, calls, defines and computes."""

    assignments: list[Assignment] = dataclasses.field(default_factory=list)
    calls: list[tuple[ast.Call, Place]] = dataclasses.field(default_factory=list)
    arithmetic: list[tuple[ast.BinOp, Place]] = dataclasses.field(default_factory=list)
    # The name by which each function or class is called, and its parameters in their order.
    signatures: list[tuple[str, list[Key]]] = dataclasses.field(default_factory=list)

    def read(self, node: ast.AST, place: Place, owner: ast.ClassDef | None = None) -> None:
        """Add `node`. It stands directly in the body of `owner`, if that is given."""
        if isinstance(node, ast.stmt):
            last = node.lineno if hasattr(node, "body") else node.end_lineno or node.lineno
            place = dataclasses.replace(place, numbers=range(node.lineno, last + 1))
        match node:
            case ast.Assign(targets, value):
                for target in targets:
                    self._assign(target, value, place, owner)
            case ast.AnnAssign(target, _, ast.expr() as value) | ast.NamedExpr(target, value):
                self._assign(target, value, place, owner)
            case ast.AugAssign(target, operator, value):
                self.arithmetic.append((result := ast.BinOp(target, operator, value), place))
                self._assign(target, result, place, owner)
            case ast.alias(name, str(alias)):
                self._assign(ast.Name(alias), ast.Name(name), place, owner)
            case ast.Dict(names, values):
                for key, item in zip(names, values, strict=True):
                    if isinstance(key, ast.Constant) and isinstance(key.value, str):
                        self.assignments.append(Assignment((FIELD, key.value), item, place))
            case ast.Return(ast.expr() as value):
                result_of = (RESULT, getattr(place.functions[0], "name", ""))
                self.assignments.append(Assignment(result_of, value, place))
            case ast.Call():
                self.calls.append((node, place))
            case ast.BinOp():
                self.arithmetic.append((node, place))
            case ast.ClassDef():
                fields = (line.target for line in node.body if isinstance(line, ast.AnnAssign))
                self.signatures.append((node.name, [(FIELD, ast.unparse(f)) for f in fields]))
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
                self._define(node, place, owner)
                place = dataclasses.replace(place, functions=(node, *place.functions))
        for child in ast.iter_child_nodes(node):
            self.read(child, place, node if isinstance(node, ast.ClassDef) else None)

    def _assign(
        self, target: ast.expr, value: ast.expr, place: Place, owner: ast.ClassDef | None
    ) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            values = value.elts if isinstance(value, ast.Tuple | ast.List) else []
            for part, item in zip(target.elts, values, strict=False):
                self._assign(part, item, place, owner)
        for key in place.keys(target)[:1]:
            self.assignments.append(Assignment((FIELD, key[1]) if owner else key, value, place))

    def _define(self, function: _Function, place: Place, owner: ast.ClassDef | None) -> None:
        given = function.args
        positional = [*given.posonlyargs, *given.args]
        defaults = [
            *zip(reversed(positional), reversed(given.defaults), strict=False),
            *zip(given.kwonlyargs, given.kw_defaults, strict=True),
        ]
        self.assignments += [Assignment((function, p.arg), v, place) for p, v in defaults if v]
        if not isinstance(function, ast.Lambda):
            names = [parameter.arg for parameter in (*positional, *given.kwonlyargs)]
            keys: list[Key] = [(function, name) for name in names if name not in ("self", "cls")]
            self.signatures.append((function.name, keys))
            if owner and function.name == "__init__":
                self.signatures.append((owner.name, keys))
            elif owner and function.decorator_list:  # perhaps a property
                called = ast.Call(ast.Name(function.name), [], [])
                self.assignments.append(Assignment((FIELD, function.name), called, place))


@functools.lru_cache(1024)
def parse(file: str, text: str) -> Module:
    """The module with this source. It is empty if the file has since been saved with an error."""
    module = Module()
    try:
        tree = ast.parse(text)
    except SyntaxError:
        return module
    module.read(tree, Place(file))
    return module


def of_program(modules: Sequence[Module]) -> Iterator[Assignment]:
    """The modules' assignments, and those that their calls make to parameters."""
    signatures: dict[str, list[list[Key]]] = {}
    for module in modules:
        yield from module.assignments
        for name, keys in module.signatures:
            signatures.setdefault(name, []).append(keys)
    for call, place in (each for module in modules for each in module.calls):
        name, arguments = callee(call), call.args
        if name == "partial" and arguments:
            name, arguments = callee(ast.Call(arguments[0], [], [])), arguments[1:]
        for keys in signatures.get(name, ()):
            yield from (Assignment(*pair, place) for pair in zip(keys, arguments, strict=False))
        for keyword in call.keywords:
            named = [k for keys in signatures.get(name, ()) for k in keys if k[1] == keyword.arg]
            for key in named or [(FIELD, keyword.arg or "")]:
                yield Assignment(key, keyword.value, place)


def callee(call: ast.Call) -> str:
    """The last part of the name that is called, such as "cast" for `tf.cast(...)`."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


@functools.lru_cache(4096)
def _locals(function: _Function) -> frozenset[str]:
    nodes = list(ast.walk(function))
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    shared = {name for n in nodes if isinstance(n, ast.Global) for name in n.names}
    return frozenset((stored | {n.arg for n in nodes if isinstance(n, ast.arg)}) - shared)
