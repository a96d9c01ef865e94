"""A step for several devices, by the most ambitious plan that works."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfmulti.devices.xla.team import OutsideError, Team
from tfmulti.errors import Error
from tfmulti.log import logger
from tfmulti.partition.attempt import Ambition, Attempt, propagated
from tfmulti.partition.layouts import UnsplittableError
from tfmulti.partition.lowering import (
    launching,
)
from tfmulti.partition.nodes import Mesh
from tfmulti.partition.shapes import sizes
from tfmulti.partition.signature import Signature
from tfmulti.partition.traced import Function

# Whether a fault of the partitioner's is raised, as in the tests, or answered with a plainer plan.
STRICT = False


_Launcher = launching.InStretches | launching.AsOneProgram


class Partitioned:
    """A step for all of a worker's devices.

    It takes the arguments' tensors, then each varying size, then the counts that vary.
    """

    def __init__(
        self,
        function: Function,
        signature: Signature,
        mesh: Mesh,
        varying: Sequence[int] = (),
        *,
        compiled: bool = False,
        team: Callable[[], Team] | None = None,
    ) -> None:
        """`varying` has this call's varying sizes, for the summary. `compiled` asks for XLA.

        `team` is called if the step would gain from having its collectives inside XLA.
        """
        self._attempt = functools.partial(propagated, function, signature, compiled, varying)
        mesh = dataclasses.replace(mesh, along=mesh.axes[-1])
        self._mesh = mesh
        batches = signature.batches if mesh.grid is None or mesh.grid.batch else ()
        self._slices = {
            device: tuple(counts[number] for _, counts in batches if counts)
            for device, number in zip(mesh.devices, mesh.numbers, strict=True)
        }
        self._plan(team if compiled and team else "the step is not compiled")

    def _plan(self, team: Callable[[], Team] | str) -> None:
        """Take the most ambitious plan that works. A `team` of words says why there is none."""
        reason = ""
        for ambition in Ambition:
            try:
                attempt = self._attempt(self._mesh, ambition)
                why = team if isinstance(team, str) else self._plan_inside(attempt, team)
                if why:
                    self.summary, self.definitions = attempt.lower()
                break
            except Exception as error:
                is_fault = not isinstance(error, UnsplittableError)
                if (
                    ambition is Ambition.NOTHING
                    or isinstance(error, Error)
                    or (is_fault and STRICT)
                ):
                    raise
                reason = f"tfmulti has a fault here ({error})" if is_fault else str(error)
        if why:
            self._run: _Launcher = launching.InStretches(self.definitions, self._slices)
        self.summary.fallback, self.summary.why_outside = reason, why
        self._symbols, self._assumed = attempt.symbols, attempt.assumed

    def _plan_inside(self, usual: Attempt, team: Callable[[], Team]) -> str:
        """Plan the step as one XLA program, or return why not."""
        if not usual.gains_inside_xla():
            return "the step would gain nothing from it"
        if len(self._mesh.axes) > 1:
            return "the mesh has several axes"
        if len(set(self._slices.values())) > 1:
            return "the batch does not divide evenly"
        try:
            gpus = team()
            mesh = dataclasses.replace(
                self._mesh, all_reduce="nccl", group_key=gpus.group_key, xla_order=gpus.order
            )
            attempt = self._attempt(mesh, usual.ambition)
            self.summary, self.definitions = attempt.lower()
            self._run = launching.AsOneProgram(self.definitions, gpus)
        except OutsideError as error:
            return str(error)
        except Exception as error:
            if STRICT:
                raise
            return f"tfmulti has a fault here ({error})"
        self.summary.inside_xla = True
        return ""

    def takes(self, varying: Sequence[int]) -> bool:
        """Whether every device gets an entry of each axis that is split, at these sizes."""
        given = dict(zip(self._symbols, varying, strict=True))
        return all((sizes.value_of(size, given) or 0) >= self._mesh.count for size in self._assumed)

    def __call__(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        try:
            return self._run(tensors)
        except OutsideError as error:
            reason = str(error)
        logger.info("A step's collectives stay outside XLA, because %s.", reason)
        self._plan(reason)
        return self._run(tensors)
