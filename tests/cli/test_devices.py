import json

import pytest

from tests.null_driver import GIB, Gpu, command

pytestmark = pytest.mark.core


def test_gpus_with_their_holders_and_tensorflows_numbers(driver, spawn):
    fast = Gpu("NVIDIA A100 [/x]", capability=80, total=40 * GIB)
    driver.set(Gpu(load=97, used=9 * GIB), fast, Gpu(load=None, used=None))
    holder = spawn("run", "--", "sh", "-c", "echo; exec sleep 600")
    holder.stdout.readline()
    gpus = json.loads(command("devices", "--json").stdout)["cards"]
    assert [gpu["tensorflow"] for gpu in gpus] == ["GPU:1", "GPU:0", "GPU:2"]
    assert [(gpu["load"], gpu["memory_used"]) for gpu in gpus[::2]] == [
        (97, 9 * GIB),
        (None, None),
    ]
    assert gpus[1]["claimed_by"]["pid"] == holder.pid
    assert not any(gpu["free"] for gpu in gpus)
    rows = [" ".join(line.split()) for line in command("devices").stdout.splitlines()]
    assert rows[2] == f"0 GPU:1 Tesla T4 {driver.uuids[0][:12]} 9.0/16 GiB 97% busy"
    assert rows[3].startswith("1 GPU:0 A100 [/x]")
    assert f"claimed by pid {holder.pid}" in rows[3]


def test_hidden_gpus_are_listed_as_such(driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    gpus = json.loads(command("devices", "--json").stdout)["cards"]
    assert [gpu["tensorflow"] for gpu in gpus] == [None, "GPU:1", None, "GPU:0"]
    assert [gpu["number"] for gpu in gpus] == [None, 1, None, 0]


def test_no_gpu_is_no_error(driver):
    driver.set(init_error=9)
    result = command("devices")
    assert (result.returncode, result.stderr) == (0, "")
    assert "No NVIDIA GPU" in result.stdout
    assert json.loads(command("devices", "--json").stdout)["cards"] == []
