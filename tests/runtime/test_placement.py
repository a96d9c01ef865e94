"""TensorFlow's own device configuration, in a fresh context whose GPUs are the null driver's."""

import ctypes
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context

import tfmulti
from tests.null_driver import GIB, Gpu
from tfmulti.config.settings import resolve
from tfmulti.hardware import claims, cuda
from tfmulti.runtime import placement, visibility

pytestmark = pytest.mark.core

BUSY = Gpu(load=97, used=9 * GIB)
FAST = Gpu("A100", capability=80, total=40 * GIB)
SLOW = Gpu(rank=1)


def place(**arguments):
    return placement.place(resolve(**arguments))


class Machine:
    """Starts a pretend process. `opened` is what TensorFlow would really be training on."""

    def __init__(self, driver, patch, folder, with_libcuda):
        self.driver, self.patch, self.folder, self.with_libcuda = (
            driver,
            patch,
            folder,
            with_libcuda,
        )

    def boot(self, *gpus, mask=None, nvml=True, tensorflow_sees=True):
        patch = self.patch
        self.driver.set(*gpus)
        if mask is not None:
            patch.setenv("CUDA_VISIBLE_DEVICES", mask)
        patch.setattr(visibility, "_initial_mask", lambda: mask)
        # A copy, since CUDA reads the environment once for each time that it is loaded.
        library = ctypes.CDLL(shutil.copy(self.driver.libraries / "cuda/libcuda.so.1", self.folder))
        with patch.context() as loading:
            loading.setattr(ctypes, "CDLL", lambda name: library)
            self.order = [self.driver.uuids.index(f"GPU-{d.uuid}") for d in cuda.devices()]
        loaded = library if self.with_libcuda else None
        patch.setattr(cuda, "ctypes", SimpleNamespace(**{**vars(ctypes), "CDLL": lambda _: loaded}))
        if self.with_libcuda:
            patch.setenv("LD_LIBRARY_PATH", self.driver.with_cuda)
        if not nvml:
            self.driver.set(*gpus, init_error=9)
        kinds = ["CPU:0"] + [f"GPU:{i}" for i in range(len(self.order) * tensorflow_sees)]
        names = [f"/physical_device:{kind}".encode() for kind in kinds]
        patch.setattr(pywrap_tfe, "TF_ListPhysicalDevices", lambda: names)
        patch.setattr(
            pywrap_tfe,
            "TF_GetDeviceDetails",
            lambda i: {"device_name": gpus[self.order[i - 1]].name},
        )
        self.context = context.Context()
        patch.setattr(context, "context", lambda: self.context)
        patch.setattr(placement, "_process", placement._Process())

    def start_runtime(self):
        self.context._context_handle = object()

    @property
    def options(self):
        return self.context._compute_gpu_options()

    @property
    def opened(self):
        return [self.order[int(i)] for i in self.options.visible_device_list.split(",") if i]

    def gpus_of(self, result):
        return [self.opened[int(name.rpartition(":")[2])] for name in result.devices]

    @property
    def claimed(self):
        with claims.ledger() as ledger:
            return [i for i, uuid in enumerate(self.driver.uuids) if ledger.holder(uuid)]


@pytest.fixture(params=[True, False], ids=["libcuda", "no-libcuda"])
def machine(request, driver_here, tmp_path):
    cuda.default_order.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TF_FORCE_GPU_ALLOW_GROWTH", "")
        patch.delenv("TF_FORCE_GPU_ALLOW_GROWTH")
        yield Machine(driver_here, patch, tmp_path, request.param)
        for claim in placement._process.claims.values():
            claim.release()
    cuda.default_order.cache_clear()


def test_only_the_chosen_gpus_are_opened_and_claimed(machine):
    machine.boot(Gpu(), BUSY, Gpu())
    result = place()
    assert result.devices == ("/device:GPU:0", "/device:GPU:1")
    assert (result.own_memory, result.shared) == (True, False)
    assert machine.opened == machine.claimed == [0, 2]
    assert machine.options.allow_growth
    assert result.summary == (
        "Using 2 GPUs: 0, 2 [Tesla T4] (every free GPU; 1 is busy: 97% load, 9.0 of 16 GiB used)"
    )


@pytest.mark.parametrize(
    ("mask", "devices", "expected"),
    [(None, "0", [0]), (None, "2,1", [2, 1]), ("0", "0", [1]), ("2,0", "1,0", [1, 2])],
)
def test_cuda_and_nvml_count_differently(machine, mask, devices, expected):
    machine.boot(SLOW, FAST, SLOW, mask=mask)
    assert machine.gpus_of(place(devices=devices)) == expected
    assert machine.claimed == sorted(expected)


@pytest.mark.parametrize(("mask", "expected"), [(None, [0, 1]), ("0", [1])])
def test_an_order_that_no_reading_predicts(machine, mask, expected):
    machine.boot(Gpu("L4", capability=89, rank=1), FAST, mask=mask)
    assert machine.gpus_of(place()) == machine.claimed == expected


def test_physical_devices_are_tensorflows(machine):
    machine.boot(SLOW, FAST)
    assert machine.gpus_of(place(devices=tf.config.list_physical_devices("GPU")[:1])) == [1]


def test_entering_again(machine):
    machine.boot(Gpu(), BUSY, Gpu(), Gpu())
    first = place()
    machine.start_runtime()
    machine.driver.set(BUSY, Gpu(), BUSY, BUSY)  # by our own training, and GPU 1 came free
    assert place().devices == first.devices
    assert machine.gpus_of(place(devices="3,0")) == [3, 0]
    assert len(place(num_gpus=2).devices) == 2
    assert place(devices="cpu").devices == ("/device:CPU:0",)
    for request in ({"devices": "1"}, {"num_gpus": 4}, {"virtual_devices": 2}):
        with pytest.raises(tfmulti.Error, match="restart"):
            place(**request)
    assert machine.claimed == [0, 2, 3]


def test_before_the_runtime_starts_the_choice_can_change(machine):
    machine.boot(Gpu(), Gpu())
    place(devices="0")
    assert machine.gpus_of(place(devices="1")) == machine.claimed == [1]
    place(devices="cpu")
    assert machine.opened == machine.claimed == []


def test_gpus_that_tensorflow_filled_before_the_scope_are_free(machine, caplog):
    ours = Gpu(used=15 * GIB, processes=((os.getpid(), 15 * GIB),))
    machine.boot(ours, Gpu(used=15 * GIB, processes=((1, 9 * GIB), (os.getpid(), 6 * GIB))), ours)
    tf.config.list_physical_devices()
    machine.start_runtime()
    assert place().devices == ("/device:GPU:0", "/device:GPU:2")
    assert "also holds memory on 1 GPU" in caplog.text


def test_after_list_local_devices_the_numbers_are_kept(machine, monkeypatch):
    monkeypatch.setenv("NULL_CONTEXTS", "all")
    machine.boot(*[Gpu(used=15 * GIB, processes=((os.getpid(), 15 * GIB),))] * 3)
    assert place(devices="2").devices == ("/device:GPU:2",)
    assert machine.opened == [0, 1, 2]
    assert machine.gpus_of(place(devices="1,2")) == [1, 2]


def test_the_scripts_set_visible_devices_is_respected(machine):
    machine.boot(Gpu(), Gpu(), Gpu())
    tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[1:], "GPU")
    with pytest.raises(tfmulti.Error, match="Remove the call"):
        place(devices="0")
    assert machine.gpus_of(place()) == [1, 2]


@pytest.mark.parametrize("nvml", [True, False])
def test_a_mask_set_too_late_still_holds(machine, nvml):
    machine.boot(Gpu(), Gpu(), Gpu(), nvml=nvml)
    machine.patch.setenv("CUDA_VISIBLE_DEVICES", "2")
    assert machine.gpus_of(place()) == machine.opened == [2]


def test_a_mask_widened_too_late_is_explained(machine):
    machine.boot(Gpu(), Gpu(), mask="0")
    machine.patch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with pytest.raises(tfmulti.Error, match="set too late"):
        place(num_gpus=2)


def test_without_nvml_tensorflows_list_is_used(machine):
    machine.boot(Gpu(), BUSY, Gpu(), mask="2,1", nvml=False)
    assert machine.gpus_of(place()) == [2, 1]


def test_gpus_that_tensorflow_does_not_see_are_never_passed_over_in_silence(machine, caplog):
    machine.boot(Gpu(), Gpu(), tensorflow_sees=False)
    place(devices="cpu")
    assert not caplog.records
    assert place().devices == ("/device:CPU:0",)
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "The driver shows 2 GPUs, but TensorFlow sees none" in caplog.text
    with pytest.raises(tfmulti.Error, match="TensorFlow sees none"):
        place(num_gpus=1)
    assert machine.claimed == []


def test_a_gpu_that_tensorflow_leaves_out_never_stands_in_for_another(machine):
    machine.boot(Gpu(), Gpu(), Gpu())
    names = [f"/physical_device:{kind}".encode() for kind in ("CPU:0", "GPU:0", "GPU:2")]
    machine.patch.setattr(pywrap_tfe, "TF_ListPhysicalDevices", lambda: names)
    assert machine.gpus_of(place()) == machine.claimed == [0]
    with pytest.raises(tfmulti.Error, match="miscounts"):
        place(devices="2")


def test_a_gpu_is_cut_into_equal_parts(machine):
    machine.boot(BUSY, Gpu(used=GIB), Gpu(used=2 * GIB))
    result = place(virtual_devices=2)
    assert (result.devices, result.shared) == (("/device:GPU:0", "/device:GPU:1"), True)
    assert machine.opened == [1]
    assert machine.options.experimental.virtual_devices[0].memory_limit_mb == [7168, 7168]
    assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
    machine.start_runtime()
    assert place().devices == place(virtual_devices=2).devices == result.devices
    assert place(num_gpus=1).devices == ("/device:GPU:0",)


def test_an_inherited_claim_is_the_scripts_own(machine, monkeypatch, caplog):
    machine.boot(Gpu(), BUSY, mask=machine.driver.uuids[1])
    with claims.ledger() as ledger:
        claim = ledger.take(machine.driver.uuids[1], "tfmulti run")
    with pytest.raises(tfmulti.Error, match="claimed by"):
        place()
    monkeypatch.setenv(claims.INHERITED, machine.driver.uuids[1])
    assert machine.gpus_of(place()) == [1]
    assert not caplog.records
    claim.release()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_does_not_keep_the_claim_of_a_dead_job(machine):
    machine.boot(Gpu())
    place()
    (ready, say_ready), (stop, say_stop) = os.pipe(), os.pipe()
    if not (worker := os.fork()):
        os.write(say_ready, b".")
        os.read(stop, 1)
        os._exit(0)
    try:
        os.read(ready, 1)
        assert machine.claimed == [0]
        for claim in placement._process.claims.values():
            claim.close()  # all that the system does for a killed process
        assert machine.claimed == []
    finally:
        os.write(say_stop, b".")
        os.waitpid(worker, 0)
        for descriptor in (ready, say_ready, stop, say_stop):
            os.close(descriptor)


def test_logical_cpus(path):
    first = int(path == "rehearsal")
    result = place(devices="cpu", virtual_devices=2)
    assert result.devices == (f"/device:CPU:{first}", f"/device:CPU:{first + 1}")
    assert (result.own_memory, result.shared) == (path == "rehearsal", True)
    alone = place(devices="cpu")
    assert (alone.devices, alone.own_memory, alone.shared) == (("/device:CPU:0",), False, False)
    with pytest.raises(tfmulti.Error, match=r"virtual_devices=9.*as 5"):
        place(devices="cpu", virtual_devices=9)


def run(script):
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result


def test_a_fresh_process_with_the_real_tensorflow(driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", driver.uuids[0])  # no real GPU has this UUID
    result = run("""
import tensorflow as tf
from tensorflow.python.client import device_lib
from tfmulti.compat.devices import runtime_started
from tfmulti.runtime.placement import place
from tfmulti.config.settings import resolve

device_lib.list_local_devices()
first = place(resolve(virtual_devices=3, dtype=tf.float16))
assert not runtime_started()
assert tuple(device.name for device in tf.config.list_logical_devices()) == first.devices
assert runtime_started()
assert place(resolve()).devices == first.devices
""")
    assert "tfmulti: WARNING: Training on the CPU" in result.stderr


@pytest.mark.gpu
def test_on_gpus_the_claimed_gpu_is_the_one_that_computes():
    run("""
import tensorflow as tf
from tfmulti.hardware import cuda, nvml
from tfmulti.runtime.placement import place
from tfmulti.config.settings import resolve

free = place(resolve()).plan.gpus
chosen = place(resolve(devices=[free[-1].uuid]))
with tf.device(chosen.devices[0]):
    assert tf.reduce_sum(tf.ones(1000)).device.endswith("GPU:0")
assert [device.uuid for device in cuda.devices() if device.active] == [free[-1].uuid[4:]]
(gpu,) = [gpu for gpu in nvml.read() if gpu.uuid == free[-1].uuid]
assert (gpu.memory_share or 0) < 0.9, "memory growth is off"
""")


@pytest.mark.gpu
def test_on_gpus_one_can_be_cut_in_two():
    run("""
import tensorflow as tf
from tfmulti.runtime.placement import place
from tfmulti.config.settings import resolve

chosen = place(resolve(num_gpus=1, virtual_devices=2))
assert tuple(device.name for device in tf.config.list_logical_devices("GPU")) == chosen.devices
for name in chosen.devices:
    with tf.device(name):
        assert float(tf.reduce_sum(tf.ones(1000))) == 1000
""")
