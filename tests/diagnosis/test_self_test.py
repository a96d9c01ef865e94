import json

import pytest

from tests.null_driver import command
from tfmulti.diagnosis.child import Outcome
from tfmulti.diagnosis.self_test import reporting

RIGHT = {"check": "sum", "ok": True, "detail": "exact"}
WRONG = {"check": "LSTM", "ok": False, "detail": "differs"}


@pytest.mark.slow
def test_it_passes_on_logical_cpus_and_times_all_three(monkeypatch):
    monkeypatch.setenv("TFMULTI_REHEARSE", "true")
    done = command("test", "--json", "--devices=cpu", timeout=900)
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["count"]) == (0, True, 2), report
    assert [check["ok"] for check in report["checks"]] == [True] * 9
    assert [list(each) for each in report["speeds"].values()] == [["one", "tfmulti", "stock"]] * 2


@pytest.mark.parametrize(
    ("told", "ok", "said"),
    [
        ({"stage": None, "checks": [RIGHT], "count": 2}, True, "Passed: 2 devices"),
        ({"stage": None, "checks": [RIGHT, WRONG]}, False, "LSTM   FAILED  differs"),
        ({}, False, "crashed while importing TensorFlow.\nlast words"),
        ({"stage": "checking the LSTM", "checks": [RIGHT]}, False, "while checking the LSTM"),
        ({"stage": "timing", "optional": False, "checks": [RIGHT]}, False, "while timing"),
        (
            {"stage": "timing", "optional": True, "speeds": {"CNN": {"one": 10, "tfmulti": 19}}},
            True,
            "10 (1.00x)  19 (1.90x)      not measured",
        ),
    ],
)
def test_only_a_whole_and_right_run_passes(told, ok, said):
    report = reporting.judge(Outcome(told, "crashed", "last words"))
    assert report.ok is ok
    assert said in str(report)


def test_a_request_that_cannot_be_met_is_an_error_and_no_report(driver):
    driver.set()
    done = command("test", "--num_gpus=2", timeout=900)
    assert (done.returncode, done.stdout) == (1, "")
    assert "2 GPUs" in done.stderr
