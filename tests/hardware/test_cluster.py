import json

import pytest

import tfmulti
from tfmulti.config import device_lists
from tfmulti.config.settings import Settings
from tfmulti.errors import RequestError
from tfmulti.hardware.clusters import cluster, slurm

pytestmark = pytest.mark.core

PAIR = {"worker": ["a:1", "b:1"]}
STEP = {
    "SLURM_STEP_NUM_TASKS": "5",
    "SLURM_STEP_NODELIST": "gpu[09-10],big",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
    "SLURM_NODEID": "1",
    "SLURM_LOCALID": "1",
    "SLURM_JOB_ID": "4711",
    "SLURM_STEP_ID": "0",
}


def config(jobs=PAIR, kind="worker", index=0, **more):
    return json.dumps({"cluster": jobs, "task": {"type": kind, "index": index}, **more})


def found(text):
    return cluster.find(Settings(), {"TF_CONFIG": text})


@pytest.mark.parametrize(
    ("text", "addresses", "worker"),
    [
        (config(index=1, environment="cloud", job={"python_module": ""}), ("a:1", "b:1"), 1),
        (config(index="1"), ("a:1", "b:1"), 1),
        (config({**PAIR, "chief": ["c:1"]}), ("c:1", "a:1", "b:1"), 1),
        (config({**PAIR, "master": ["c:1"]}, "master"), ("c:1", "a:1", "b:1"), 0),
        (config({**PAIR, "evaluator": ["e:1"], "ps": []}), ("a:1", "b:1"), 0),
        (config({"worker": {"1": "b:1", "0": "[::1]:2"}}), ("[::1]:2", "b:1"), 0),
    ],
)
def test_tf_config(text, addresses, worker):
    assert found(text) == cluster.Cluster(addresses, worker, "TF_CONFIG")


@pytest.mark.parametrize(
    "text",
    [
        "",
        " {}",
        '{"environment": "cloud"}',
        config({"chief": ["a:1"]}, "chief"),
        config(kind="evaluator"),
    ],
)
def test_a_process_that_trains_alone(text):
    assert found(text) is None


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{'cluster': {}}", "its text is not JSON"),
        ("[]", "its text is not a JSON object"),
        (json.dumps({"cluster": PAIR}), "task is missing"),
        (json.dumps({"clusters": PAIR}), "cluster is missing"),
        (json.dumps({"cluster": PAIR, "task": {"index": 0}}), "task.type is missing"),
        (json.dumps({"cluster": PAIR, "task": {"type": "worker"}}), "task.index is missing"),
        (config([]), "cluster is []"),
        (config({"worker": "a:1,b:1"}), 'cluster.worker is "a:1,b:1"'),
        (config({"worker": ["a:1", "b"]}), 'cluster.worker[1] is "b"'),
        (config({"worker": ["a:1", 2]}), "cluster.worker[1] is 2"),
        (config({"worker": ["a:1", "a:1"]}), "cluster lists a:1 twice"),
        (config({"workers": ["a:1"]}), "cluster.workers is not"),
        (config({**PAIR, "ps": ["p:1"]}), "cluster.ps lists parameter servers"),
        (config({"chief": ["a:1", "b:1"]}, "chief"), "cluster.chief and"),
        (config(kind="chief"), 'task.type is "chief"'),
        (config(index=2), "task.index is 2"),
        (config(index=-1), "task.index is -1"),
        (config(index=None), "task.index is null"),
    ],
)
def test_a_malformed_tf_config_names_the_field(text, words):
    with pytest.raises(RequestError) as raised:
        found(text)
    assert f"TF_CONFIG: {words}" in str(raised.value)


def test_flags_come_before_tf_config_and_that_before_slurm():
    everything = {**STEP, "TF_CONFIG": config()}
    flags = Settings(worker_hosts=("x:1", "y:1"), task_index=1)
    assert cluster.find(flags, everything) == cluster.Cluster(("x:1", "y:1"), 1, "--worker_hosts")
    assert cluster.find(Settings(), everything).source == "TF_CONFIG"
    assert cluster.find(Settings(distribution_strategy="mirrored"), everything) is None


@pytest.mark.parametrize(("hosts", "index"), [(("a:1", "b:1"), None), (("a:1",), 1), ((), 1)])
def test_flags_that_do_not_fit(hosts, index):
    with pytest.raises(RequestError, match="--task_index"):
        cluster.find(Settings(worker_hosts=hosts, task_index=index), {})


@pytest.mark.parametrize(
    ("text", "chief"), [("", True), (config(), True), (config(index=1), False)]
)
def test_is_chief_before_any_scope(monkeypatch, text, chief):
    monkeypatch.setenv("TF_CONFIG", text)
    assert tfmulti.is_chief() is chief


def test_slurm_step():
    step = cluster.find(Settings(), STEP)
    hosts, ports = zip(*(address.split(":") for address in step.addresses), strict=True)
    assert hosts == ("gpu09", "gpu09", "gpu10", "gpu10", "big")
    assert (step.worker, len(set(step.addresses))) == (3, 5)
    for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"):
        other = cluster.find(Settings(), {**STEP, name: str(int(STEP[name]) + 1)})
        assert not {address.split(":")[1] for address in other.addresses} & set(ports)


def test_a_batch_script_without_srun_trains_alone():
    assert cluster.find(Settings(), {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "4"}) is None


def test_host_lists():
    names = ["r1n1", "r1n3", "r2n1", "r2n3", "a-099.x", "a-100.x"]
    assert slurm.hostnames("r[1-2]n[1,3],a-[099-100].x") == names


@pytest.mark.parametrize(
    "name", ["SLURM_STEP_NODELIST", "SLURM_STEP_TASKS_PER_NODE", "SLURM_NODEID"]
)
def test_a_broken_slurm_variable_is_named(name):
    with pytest.raises(RequestError, match=name):
        cluster.find(Settings(), {**STEP, name: "gpu[1"})


@pytest.mark.parametrize(
    ("variables", "settings", "devices"),
    [
        ({}, Settings(), device_lists.parse("2,3")),
        ({"SLURM_GPUS_PER_TASK": "4"}, Settings(), "all"),
        ({"SLURM_TRES_PER_TASK": "cpu=8"}, Settings(), device_lists.parse("2,3")),
        ({"SLURM_NODEID": "2", "SLURM_LOCALID": "0"}, Settings(), "all"),
        ({}, Settings(num_gpus=1), None),
    ],
)
def test_a_task_keeps_its_part_of_the_gpus_that_slurm_gave(variables, settings, devices):
    step = cluster.find(settings, {**STEP, **variables})
    assert cluster.with_given_gpus(step, settings, 4, {}).devices == devices


@pytest.mark.parametrize(
    ("variables", "gpus", "devices"),
    [
        ({"SLURM_GPUS_PER_TASK": "1", "SLURM_GPU_BIND": "none"}, 2, "1,"),
        ({"SLURM_GPUS_PER_TASK": "a100:2", "SLURM_GPU_BIND": "verbose,none"}, 4, "2,3"),
        ({"SLURM_TRES_PER_TASK": "gres:gpu:1", "SLURM_TRES_BIND": "gpu:none"}, 2, "1,"),
        ({"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu=1", "SLURM_TRES_BIND": "gres/gpu:none"}, 3, "1,"),
        ({"SLURM_TRES_PER_TASK": "gres/gpu:a100=2", "SLURM_GPU_BIND": "none"}, 5, "2,3"),
        ({"SLURM_TRES_PER_TASK": "gres/gpu=2", "SLURM_TRES_BIND": "gres/gpu:per_task:2"}, 2, "all"),
        ({"SLURM_GPU_BIND": "closest"}, 2, "all"),
        # As Slurm 22.05 sets them when the options are srun's own.
        ({"SLURMD_TRES_BIND": "gpu:per_task:2"}, 2, "all"),
        ({"SLURMD_TRES_BIND": "gpu:none", "SLURM_GPUS_ON_NODE": "4"}, 4, "2,3"),
        ({"SLURMD_TRES_BIND": "gpu:none", "SLURM_GPUS_PER_TASK": "2"}, 4, "2,3"),
        ({"SLURMD_TRES_BIND": "gpu:per_task:2", "SLURM_GPU_BIND": "none"}, 2, "all"),
    ],
)
def test_tasks_divide_the_gpus_unless_slurm_binds_them(variables, gpus, devices):
    step = cluster.find(Settings(), {**STEP, **variables})
    chosen = cluster.with_given_gpus(step, Settings(), gpus, variables).devices
    assert chosen == device_lists.parse(devices)


def test_a_task_that_is_shown_other_jobs_gpus_takes_none():
    variables = {**STEP, "SLURMD_TRES_BIND": "gpu:none", "SLURM_GPUS_ON_NODE": "2"}
    with pytest.raises(RequestError, match=r"2 of the node's 4 GPUs.*--gpus-per-node=2"):
        cluster.with_given_gpus(cluster.find(Settings(), variables), Settings(), 4, variables)


def test_gpus_that_do_not_divide_among_the_tasks_get_advice():
    with pytest.raises(RequestError, match=r"its 3 GPUs.*--gpus-per-task=1 --gpu-bind=none"):
        cluster.with_given_gpus(cluster.find(Settings(), STEP), Settings(), 3, STEP)


@pytest.mark.parametrize(
    ("mask", "devices"), [({}, None), ({"CUDA_VISIBLE_DEVICES": "2,3"}, "all")]
)
def test_a_worker_keeps_the_gpus_inside_its_mask(mask, devices):
    assert cluster.with_given_gpus(found(config()), Settings(), 2, mask).devices == devices
