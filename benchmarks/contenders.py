"""Time one way of training one model. compare.py calls `measure` in a process of its own."""

import contextlib
import dataclasses
import os
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any

import networks

# name: the modules that it needs besides tfmulti's own
CONTENDERS = {
    "plain": (),  # Keras on one device
    "scope1": (),  # tfmulti on one device
    "stock": (),  # MirroredStrategy
    "tf_keras": ("tf_keras",),  # Keras 2 with MirroredStrategy
    "jax": ("jax",),  # Keras on JAX with DataParallel
    "tfmulti": (),
    "rehearsal": (),  # tfmulti on CPUs, with the feed and collectives of GPUs
}
ONE_DEVICE = ("plain", "scope1")


@dataclasses.dataclass(frozen=True)
class Job:
    contender: str
    network: str
    devices: int
    gpus: bool
    batch_size: int
    seconds: float
    inference: bool
    growth: bool


def measure(job: Job) -> dict[str, float]:
    """Milliseconds a step, seconds to the first step, and peak memory in MiB."""
    keras, scope = _set_up(job)
    with scope():
        model = networks.NETWORKS[job.network](keras)
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    data = networks.batches(job.network, model, job.batch_size)

    class Clock(keras.callbacks.Callback):
        def start(self, *_: Any, **__: Any) -> None:
            self.began = time.perf_counter()

        def stop(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter() - self.began)

        on_epoch_begin = on_test_begin = on_predict_begin = start
        on_epoch_end = on_test_end = on_predict_end = stop

    def fit(steps: int, epochs: int = 1) -> float:
        times.clear()
        model.fit(data, steps_per_epoch=steps, epochs=epochs, callbacks=[Clock()], **quiet)
        return statistics.median(times[-3:]) / steps

    times: list[float] = []
    quiet = {"verbose": 0, "shuffle": False}
    results = {"first": _timed(lambda: fit(1))}
    _verify(job, model)
    steps = max(5, round(job.seconds / 3 / fit(3, epochs=3)))
    results["fit"] = 1000 * fit(steps, epochs=4)
    results["memory"] = _peak()
    if job.gpus:
        results["gpu"] = _gpu_peak(job)
    if job.growth:
        fit(steps * 10, epochs=4)
        results["growth"] = _peak() / results["memory"]
    if job.inference:
        inputs = data.map(lambda x, _: x).prefetch(2)
        for name, source in (("evaluate", data), ("predict", inputs)):
            run = getattr(model, name)
            run(source, steps=2, verbose=0)
            count = max(200, steps * 3)
            run(source, steps=count, verbose=0, callbacks=[Clock()])
            results[name] = 1000 * times[-1] / count
    return results


def _set_up(job: Job) -> tuple[Any, Callable[[], Any]]:
    import tensorflow as tf

    if job.contender == "jax":
        tf.config.set_visible_devices([], "GPU")  # it only reads the data
        import jax

        if not job.gpus:
            jax.config.update("jax_num_cpu_devices", job.devices)
        import keras

        devices = keras.distribution.list_devices()[: job.devices]
        keras.distribution.set_distribution(keras.distribution.DataParallel(devices=devices))
        return keras, contextlib.nullcontext
    if job.contender == "tf_keras":
        import tf_keras as keras
    else:
        import keras
    if job.contender == "plain":
        return keras, contextlib.nullcontext
    if job.contender in ("stock", "tf_keras"):
        if not job.gpus:
            cuts = [tf.config.LogicalDeviceConfiguration()] * job.devices
            tf.config.set_logical_device_configuration(tf.config.list_physical_devices()[0], cuts)
        names = [f"{'GPU' if job.gpus else 'CPU'}:{i}" for i in range(job.devices)]
        return keras, tf.distribute.MirroredStrategy(names).scope

    import tfmulti

    os.environ["TFMULTI_REHEARSE"] = str(job.contender == "rehearsal")
    where = (
        {"num_gpus": job.devices}
        if job.gpus
        else {"devices": "cpu", "virtual_devices": job.devices}
    )
    return keras, lambda: tfmulti.scope(sync_batch_norm=job.network != "resnet_local", **where)


def _verify(job: Job, model: Any) -> None:
    """A contender on the wrong back end trains on one device and says nothing."""
    if job.contender == "jax":
        used = len(model.weights[0].value.devices())
    else:
        used = model.distribute_strategy.num_replicas_in_sync
    if used != job.devices:
        raise RuntimeError(f"{job.contender} trained on {used} devices and not on {job.devices}")


def _timed(action: Callable[[], Any]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def _gpu_peak(job: Job) -> float:
    """The most that the framework has had in use on its first GPU."""
    if job.contender == "jax":
        import jax

        return jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 2**20
    import tensorflow as tf

    return tf.config.experimental.get_memory_info("GPU:0")["peak"] / 2**20


def _peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
