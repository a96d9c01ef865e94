"""Run a step's XLA program, collectives and all, on JAX's CPU replicas.

TensorFlow's own XLA has no collectives on CPUs, and the null driver computes nothing. Here the
step is planned and launched as for GPUs. Only the team is another: it takes the program that
TensorFlow makes of the function, and gives it to the XLA in jaxlib.
"""

import contextlib
import functools
import itertools
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.compiler.xla.service import hlo_pb2
from tensorflow.python.eager import context

from tfmulti.devices.xla import teams
from tfmulti.devices.xla.team import OutsideError

REPLICAS = 4


@functools.cache
def _jax():
    import jax

    jax.config.update("jax_num_cpu_devices", REPLICAS)
    return jax


class Replay:
    """Stands for a `Team`. As on a DGX-1, the ranks need not follow the devices' numbers."""

    group_key, compares_copies, doubt = 1, True, ""

    def __init__(self, devices, order):
        self.devices, self.order, self.runs = devices, order, 0
        self._programs = {}

    def compile(self, name, arguments, results):
        modules = {_module(name, *each) for each in zip(self.devices, arguments, strict=True)}
        if len(modules) > 1:
            raise OutsideError("the GPUs would not run the same executable")
        self._programs[_key(name, arguments)] = _Program(modules.pop(), len(self.devices))
        return 0

    def require_room(self, needed):
        pass

    def run(self, name, arguments, results):
        self.runs += 1
        program, ranked = self._programs[_key(name, arguments)], [arguments[n] for n in self.order]
        outputs = dict(zip(self.order, program.run(ranked), strict=True))
        return [
            self._finish(n, program, arguments[n], outputs[n], results) for n in sorted(outputs)
        ]

    def _finish(self, number, program, arguments, outputs, results):
        """The outputs after the function's results are the new values of its variables."""
        assert sorted(program.written) == list(range(results, len(outputs)))
        with tf.device(self.devices[number]):
            for output, index in program.written.items():
                tf.raw_ops.AssignVariableOp(resource=arguments[index], value=outputs[output])
            return [tf.identity(each) for each in outputs[:results]]


class _Program:
    def __init__(self, serialized, count):
        jax = _jax()
        from jax._src.lib import _jax as jaxlib
        from jax._src.lib import xla_client
        from jax.extend.backend import get_backend

        module = hlo_pb2.HloModuleProto.FromString(serialized)
        aliases = module.input_output_alias.entries
        self.written = {each.output_shape_index[0]: each.parameter_number for each in aliases}
        module.ClearField("input_output_alias")
        computation = xla_client.XlaComputation(module.SerializeToString())
        self._dtypes = [p.numpy_dtype() for p in computation.program_shape().parameter_shapes()]
        self._devices = jax.devices("cpu")[:count]
        options = xla_client.CompileOptions()
        options.num_replicas = count
        options.device_assignment = xla_client.DeviceAssignment.create(np.arange(count)[:, None])
        self._executable = get_backend("cpu").compile_and_load(
            jaxlib.mlir.xla_computation_to_mlir_module(computation),
            xla_client.DeviceList(tuple(self._devices)),
            options,
        )

    def run(self, by_rank):
        jax = _jax()
        sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(self._devices), "d"), jax.P())

        def spread(dtype, *tensors):
            values = [_value(each, dtype) for each in tensors]
            arrays = list(map(jax.device_put, values, self._devices))
            return jax.make_array_from_single_device_arrays(values[0].shape, sharding, arrays)

        with jax.enable_x64():
            given = list(itertools.starmap(spread, zip(self._dtypes, *by_rank, strict=True)))
            outputs = self._executable.execute_sharded(
                given
            ).disassemble_into_single_device_arrays()
            return [[np.array(each[rank]) for each in outputs] for rank in range(len(by_rank))]


def _module(name, device, arguments):
    serialized = context.context().get_compiler_ir(
        device_name=f"/job:localhost/replica:0/task:0{device}",
        platform_name=None,
        function_name=name,
        flat_args=arguments,
        captured_inputs=[],
        stage="hlo_serialized",
    )
    module = hlo_pb2.HloModuleProto.FromString(serialized)
    module.ClearField("id")  # which counts the modules of the process
    return module.SerializeToString(deterministic=True)


def _key(name, arguments):
    return name, *(tuple(each.shape) for each in arguments[0])


def _value(tensor, dtype):
    if tensor.dtype == tf.resource:
        tensor = tf.raw_ops.ReadVariableOp(resource=tensor, dtype=dtype)
    return np.array(tensor)


@contextlib.contextmanager
def replayed():
    """Let every step that gains run as one program. Yields the teams, which count their runs."""
    made = {}

    def team_of(group):
        order = tuple(np.roll(range(len(group.devices)), 1).tolist())
        if group.settings.xla_collectives is False:
            raise OutsideError("xla_collectives is False")
        team = made.setdefault(group.devices, Replay(group.devices, order))
        if team.doubt:
            raise OutsideError(team.doubt)
        return team

    with mock.patch.object(teams, "of", team_of):
        yield made.values()
