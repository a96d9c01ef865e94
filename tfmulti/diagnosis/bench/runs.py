"""Run a script on 1, 2, ... N devices, each time in a fresh process."""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TypedDict

from tfmulti.config import settings
from tfmulti.diagnosis import child
from tfmulti.diagnosis.bench.scaling import Point, Scaling, Skipped
from tfmulti.errors import Error, RequestError
from tfmulti.hardware import reservation, survey
from tfmulti.jobs import handover
from tfmulti.log import counted

# Called with the measurements made, those planned in all, and what is going on.
Progress = Callable[[int, int | None, str], None]


@dataclasses.dataclass(frozen=True)
class BenchRequest:
    """What to measure."""

    argv: Sequence[str]  # the script and its arguments
    devices: Mapping[str, object]  # settings that overrule the script's
    batch_sizes: Sequence[int]  # if empty, the script's and two larger ones
    steps: int
    repeats: int
    timeout: float


class ChildTask(TypedDict):
    """What one child process is to measure. It travels as JSON."""

    count: int  # of devices
    settings: dict[str, object]
    batch_sizes: list[int]
    steps: int
    repeats: int


def run(request: BenchRequest, progress: Progress) -> Scaling:
    if not os.path.isfile(request.argv[0]):
        raise RequestError(
            f"There is no script {request.argv[0]!r}. Type: tfmulti bench [OPTIONS] train.py ARGS"
        )
    points: list[Point] = []
    skipped: list[Skipped] = []
    sizes, planned = list(request.batch_sizes), None

    def measure(
        count: int, asked: Mapping[str, object], options: handover.PopenOptions
    ) -> child.Outcome:
        def heard(facts: child.Facts) -> None:
            if "point" in facts:
                points.append(Point(count, **facts["point"]))
            if "skipped" in facts:
                skipped.append(Skipped(count, **facts["skipped"]))
            progress(len(points) + len(skipped), planned, counted(count, "device"))

        heard({})
        order = ChildTask(
            count=count,
            settings=dict(asked),
            batch_sizes=sizes,
            steps=request.steps,
            repeats=request.repeats,
        )
        arguments = [json.dumps(order), *request.argv]
        module = "tfmulti.diagnosis.bench.script"
        return child.run(module, arguments, timeout=request.timeout, heard=heard, **options)

    # The baseline also shows which devices and which batch size the script asks for.
    unclaimed = handover.PopenOptions(env=dict(os.environ), pass_fds=[])
    first = measure(1, request.devices, unclaimed)
    if not points:
        raise Error(_failure(request.argv[0], first, skipped))
    skipped += _unmeasured(1, first.told["batch_sizes"], [*points, *skipped], first)
    sizes = [point.batch_size for point in points]
    pool = first.told["pool"]
    is_final = "virtual_devices" in request.devices or bool(request.devices and pool["gpus"])
    most, uuids, shared = _pool(pool, is_final=is_final)
    planned = len(first.told["batch_sizes"]) + (most - 1) * len(sizes)
    # Claimed for all the runs, or each would take the load of the one before for a stranger's.
    claim = settings.Settings(devices=tuple(uuids) or "cpu")
    held = reservation.reserve(claim, survey.survey, "tfmulti bench")
    asked: dict[str, object] = {"devices": "all" if uuids else "cpu"}
    options = handover.popen_options(held) if uuids else unclaimed
    if pool["gpus"] and not uuids:  # GPUs that NVML does not know
        asked = dict(request.devices)
    elif shared:
        asked["virtual_devices"] = most
    try:
        for count in range(2, most + 1):
            outcome = measure(count, asked, options)
            skipped += _unmeasured(count, sizes, [*points, *skipped], outcome)
    finally:
        held.release()
    return Scaling(
        request.argv[0],
        first.told["batch_size"],
        tuple(points),
        tuple(skipped),
        processor="GPU" if pool["gpus"] else "CPU",
        shared=shared,
        scoped=not first.told.get("unscoped"),
        is_loop=bool(first.told.get("loop")),
    )


def _pool(pool: child.Facts, *, is_final: bool) -> tuple[int, list[str], bool]:
    """How many devices, of which GPUs, and whether they share one processor.

    A script that takes one device is run on more, since that is the question being asked.
    """
    uuids = list(pool["uuids"])
    if is_final or pool["count"] > 1 or (pool["gpus"] and not uuids):
        return pool["count"], uuids, pool["shared"]
    if not uuids:
        return 2, [], True
    gpus = reservation.with_holders(survey.survey()).gpus
    uuids += [gpu.uuid for gpu in gpus if gpu.free and gpu.uuid not in uuids]
    uuids = uuids[: settings.resolve().max_gpus]
    return len(uuids), uuids, False


def _unmeasured(
    count: int, sizes: Sequence[int], known: Sequence[Point | Skipped], outcome: child.Outcome
) -> list[Skipped]:
    done = {result.batch_size for result in known if result.devices == count}
    reason = outcome.told.get("error") or "".join(outcome.output.splitlines()[-1:])
    reason = f"the script {outcome.failure or 'ended'}: {reason}"
    return [Skipped(count, size, reason) for size in sizes if size not in done]


def _failure(script: str, outcome: child.Outcome, skipped: Sequence[Skipped]) -> str:
    if outcome.told.get("done"):
        reasons = "".join(f"\n  {skip}" for skip in skipped)
        return f"Nothing could be measured. Pass other --batch_sizes.{reasons}"
    problem = f"{script} {outcome.failure}."
    if outcome.hung:
        problem += " If it only needs longer to reach its training, raise --timeout."
    elif not outcome.failure:
        problem = (
            f"{script} ended without calling model.fit or a tfmulti.step that takes gradients, "
            "which is what bench measures. In a hand-written loop, put @tfmulti.step in the place "
            "of @tf.function."
        )
    return problem + (f" Its last output:\n{outcome.output}" if outcome.output else "")
