"""Interception of TensorFlow's random ops and variable writes, for the length of a trial."""

import contextlib
import functools
import inspect
import random
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import tensorflow as tf

from tfmulti.compat.hooks import find

_ops = "tensorflow.python.ops"
_Variable = find(f"{_ops}.resource_variable_ops:ResourceVariable")
_context = find("tensorflow.python.eager.context:context")

# Every public random function ends in one of these generated ones.
_DRAWS = {
    "gen_random_ops": {
        "multinomial": "choice",
        "parameterized_truncated_normal": "positive",
        "random_gamma": "positive",
        "random_poisson_v2": "positive",
        "random_shuffle": "shuffle",
        "random_standard_normal": "normal",
        "random_uniform": "uniform",
        "random_uniform_int": "integer",
        "truncated_normal": "normal",
    },
    "gen_stateful_random_ops": {"stateful_random_binomial": "positive"},
    "gen_stateless_random_ops": {
        "stateless_multinomial": "choice",
        "stateless_parameterized_truncated_normal": "positive",
        "stateless_random_binomial": "positive",
        "stateless_random_poisson": "positive",
    },
    "gen_stateless_random_ops_v2": {
        "stateless_random_gamma_v3": "positive",
        "stateless_random_normal_v2": "normal",
        "stateless_random_uniform_int_v2": "integer",
        "stateless_random_uniform_v2": "uniform",
        "stateless_shuffle": "shuffle",
        "stateless_truncated_normal_v2": "normal",
    },
}
_WRITES = [name for name in dir(_Variable) if name.startswith(("assign", "scatter_"))]


@contextlib.contextmanager
def replacing_draws(replace: Callable[[str, tf.Tensor, dict[str, Any]], Any]) -> Iterator[None]:
    """Pass each draw through `replace(kind, drawn, arguments)`, and use up no seeds."""

    def draw(original: Any, kind: str, *args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(original).bind(*args, **kwargs).arguments
        return replace(kind, original(*args, **kwargs), arguments)

    with contextlib.ExitStack() as stack:
        for module, kinds in _DRAWS.items():
            for name, kind in kinds.items():
                hooked = functools.partial(draw, find(f"{_ops}.{module}:{name}"), kind)
                stack.enter_context(mock.patch.object(find(f"{_ops}.{module}"), name, hooked))
        # Eager ops take their seeds from this generator once `tf.random.set_seed` has made it.
        # Each seed also has a kernel that counts its draws, so the trial gets other seeds.
        stack.enter_context(
            mock.patch.object(_context(), "_rng", random.Random("trial"), create=True)
        )
        yield


@contextlib.contextmanager
def before_writes(notice: Callable[[tf.Variable], None]) -> Iterator[None]:
    """Call `notice(variable)` before any variable is written."""

    def watched(original: Any, variable_of: Callable[[Any], tf.Variable]) -> Any:
        def write(self: Any, *args: Any, **kwargs: Any) -> Any:
            notice(variable_of(self))
            return original(self, *args, **kwargs)

        return write

    with contextlib.ExitStack() as stack:
        for name in _WRITES:
            write = watched(getattr(_Variable, name), lambda variable: variable)
            stack.enter_context(mock.patch.object(_Variable, name, write))
        skip = watched(tf.random.Generator.skip, lambda generator: generator.state)
        stack.enter_context(mock.patch.object(tf.random.Generator, "skip", skip))
        yield
