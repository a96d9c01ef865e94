"""`tfmulti test`: results and speed on this machine's GPUs. This process loads no TensorFlow."""

import dataclasses
import json
import os
import platform
from collections.abc import Callable, Mapping
from typing import TypedDict

import tfmulti
from tfmulti.diagnosis import child
from tfmulti.errors import RequestError
from tfmulti.hardware import limits, nvml
from tfmulti.tables import Table


class Check(TypedDict):
    """The result of one check."""

    check: str
    ok: bool
    detail: str


@dataclasses.dataclass(frozen=True)
class SelfTestReport:
    """Its fields are the keys of `--json`."""

    ok: bool
    versions: dict[str, str]
    cores: float
    devices: str  # which were chosen, and why
    count: int
    shared: bool  # they are logical devices on one processor
    all_reduce: str
    checks: list[Check]
    speeds: dict[str, dict[str, float]]  # examples a second, by model and then by contender
    failure: str  # why the test did not run to its end
    output: str  # the last lines before that
    why_outside_xla: str = ""  # why no step's collectives run inside XLA on these devices

    def __str__(self) -> str:
        versions = ", ".join(f"{name} {number}" for name, number in self.versions.items())
        devices = f"{self.devices}; all_reduce={self.all_reduce}; {self.cores:g} CPU cores."
        rows = [(c["check"], "ok" if c["ok"] else "FAILED", c["detail"]) for c in self.checks]
        parts = [
            f"{versions}\n{devices}" if self.devices else versions,
            Table(("Check", "Result", "Detail"), rows).text(),
            f"Collectives run outside XLA, because {self.why_outside_xla}."
            if self.why_outside_xla
            else "",
            self._speed().text() if self.speeds else "",
            f"{self.failure}\n{self.output}".strip(),
            f"Passed: {self.count} devices give one device's result."
            if self.ok
            else "FAILED. Type `tfmulti doctor`, and put both reports in an issue.",
        ]
        return "\n\n".join(filter(None, parts))

    def _speed(self) -> Table:
        def cell(speeds: dict[str, float], name: str) -> str:
            if name not in speeds:
                return "not measured"
            return f"{speeds[name]:.0f} ({speeds[name] / speeds['one']:.2f}x)"

        columns = {"one": "One device", "tfmulti": "tfmulti"}
        if any("outside_xla" in speeds for speeds in self.speeds.values()):
            columns["outside_xla"] = "xla_collectives=False"
        columns["stock"] = "MirroredStrategy"
        return Table(
            ("Examples a second", *columns.values()),
            [(model, *(cell(each, c) for c in columns)) for model, each in self.speeds.items()],
            right=tuple(columns.values()),
            notes=["These devices share one processor, so this is not how real GPUs scale."]
            if self.shared
            else ["Every device gets the same batch size. MirroredStrategy's batch norm is local."],
        )


def run(asked: Mapping[str, object], timeout: float, show: Callable[[str], None]) -> SelfTestReport:
    """`asked` are settings of the scope to test. `show` is told each stage as it begins."""

    def heard(facts: child.Facts) -> None:
        if facts.get("stage"):
            show(facts["stage"])

    env = {**os.environ, "KERAS_BACKEND": "tensorflow"}
    module = "tfmulti.diagnosis.self_test.checks"
    outcome = child.run(module, [json.dumps(asked)], timeout=timeout, env=env, heard=heard)
    if "refusal" in outcome.told:
        raise RequestError(outcome.told["refusal"])
    return judge(outcome)


def judge(outcome: child.Outcome) -> SelfTestReport:
    """It passes if every check ran and was right. Only MirroredStrategy may fail."""
    told = outcome.told
    stage, checks = told.get("stage", "importing TensorFlow"), told.get("checks", [])
    versions = {
        "tfmulti": tfmulti.__version__,
        "TensorFlow": told.get("tensorflow"),
        "Keras": told.get("keras"),
        "Python": platform.python_version(),
        "driver": nvml.versions()[0],
    }
    return SelfTestReport(
        ok=all(check["ok"] for check in checks) and (not stage or told.get("optional", False)),
        versions={name: number for name, number in versions.items() if number},
        cores=limits.cores()[0],
        devices=told.get("devices", ""),
        count=told.get("count", 0),
        shared=told.get("shared", False),
        all_reduce=told.get("all_reduce", ""),
        checks=checks,
        speeds=told.get("speeds", {}),
        failure=f"The test {outcome.failure or 'exited'} while {stage}." if stage else "",
        output=outcome.output if stage else "",
        why_outside_xla=told.get("why_outside_xla", ""),
    )
