"""The manual's scripts for Optuna and MLflow, on two real workers."""

import contextlib
import re
import sqlite3
import subprocess

import pytest

from tests.multiworker import kit
from tests.null_driver import TFMULTI

NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}


def rows(file, query):
    with contextlib.closing(sqlite3.connect(file)) as store:
        return store.execute(query).fetchall()


@pytest.mark.slow
def test_two_workers_follow_one_study_and_make_one_run(tmp_path):
    page = (kit.ROOT / "docs" / "several-machines.md").read_text(encoding="utf-8")
    section = re.search(r"^## Experiment tracking.*?(?=^## )", page, re.S | re.M)[0]
    blocks = re.findall(r"^```py\n(.*?)^```", section, re.S | re.M)
    report = "print('ended with', run_id, best['units'], loss)"
    (tmp_path / "train.py").write_text("\n".join([*blocks, report]))
    done = subprocess.run(
        [*TFMULTI, "launch", "--workers=2", "--devices=cpu", "train.py"],
        env=kit.environment(**NO_TELEMETRY),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    chiefs, others = re.findall(r"ended with (\S+) (\S+) (\S+)", done.stdout)
    assert chiefs == others
    run_id, units, loss = chiefs

    study, runs = tmp_path / "optuna.db", tmp_path / "mlflow.db"
    assert rows(study, "select state from trials") == [("COMPLETE",)] * 2
    best = "select param_value from trial_params join trial_values using (trial_id) order by value"
    assert rows(study, best)[0] == (int(units),)
    assert rows(runs, "select run_uuid, status from runs") == [(run_id, "FINISHED")]
    assert rows(runs, "select key, value from metrics") == [("loss", float(loss))]
