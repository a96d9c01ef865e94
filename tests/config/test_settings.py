import math
import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest
from absl import flags as absl_flags
from hypothesis import given
from hypothesis import strategies as st

import tfmulti
from tfmulti.config import device_lists, flags
from tfmulti.config.device_lists import Physical, Span
from tfmulti.config.options import OPTIONS
from tfmulti.config.settings import Settings, resolve

pytestmark = pytest.mark.core

PhysicalDevice = namedtuple("PhysicalDevice", "name device_type")
ZERO_AND_TWO = (Span(0, 0), Span(2, 2))


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(flags._definitions, "registries", ())
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    return absl_flags.FlagValues()


def parsed(registry, *argv):
    tfmulti.define_flags(registry)
    registry(["train.py", *argv])


@pytest.mark.parametrize(
    "typed",
    [
        *("0,2", "0, 2", "0,2,", "[0,2]", "GPU:0,gpu:2", "/gpu:0 /gpu:2", "cuda:0,cuda:2", "0 2"),
        *("0，2", "\uff10\u3001\uff12", "(0; 2)", "['0', '2']", " 0,\n2 ", "gpu0, GPU: 2", "00,02"),
        *([0, 2], (0, 2), ["0", "cuda:2"], np.array([0, 2]), range(0, 3, 2)),
        ["/device:GPU:0", "/device:GPU:2"],
    ],
    ids=repr,
)
def test_lists_are_read_as_people_type_them(typed):
    assert resolve(devices=typed).devices == ZERO_AND_TWO


@pytest.mark.parametrize(
    ("typed", "meaning"),
    [
        *[(text, (Span(1, 3),)) for text in ("1-3", "1 - 3", "1\u20133", "gpu:1-3", range(1, 4))],
        *[(text, "cpu") for text in ("cpu", "CPU", "/cpu:0", "/device:CPU:0", ["cpu"])],
        ("ALL", "all"),
        ("2", (Span(2, 2),)),
        ("gpu-6E34", ("GPU-6e34",)),
        ("6e340b9c-ffb3", ("GPU-6e340b9c-ffb3",)),
        (range(10**12), (Span(0, 10**12 - 1),)),
        ([], ()),
        (PhysicalDevice("/physical_device:GPU:1", "GPU"), (Physical(1),)),
        (
            [PhysicalDevice(f"/physical_device:{kind}:0", kind) for kind in ("CPU", "GPU")],
            (Physical(0),),
        ),
    ],
    ids=repr,
)
def test_other_ways_to_name_devices(typed, meaning):
    assert resolve(devices=typed).devices == meaning


@given(st.text(alphabet="0123456789,- :[]gpucda/GPU，x.\n"))
def test_any_text_is_refused_or_reads_back_the_same(text):
    try:
        devices = resolve(devices=text).devices
    except tfmulti.Error as error:
        assert "devices=" in str(error)
    else:
        assert devices is None or device_lists.parse(device_lists.show(devices)) == devices


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"devices": 2}, 'num_gpus=2 for that many GPUs, or devices="2"'),
        ({"devices": np.int64(2)}, "num_gpus=2"),
        ({"devices": "0,banana"}, "'banana' names no GPU"),
        ({"devices": "0.2"}, "names no GPU"),
        ({"devices": "0 -1"}, '"all" for every GPU'),
        ({"devices": "cpu,0"}, "cannot be listed with other devices"),
        ({"devices": "cpu:0,cpu:1"}, "virtual_devices=2"),
        ({"devices": range(0, 10**12, 2)}, "more than 1024"),
        ({"devices": [True]}, "names no GPU"),
        ({"devices": ","}, "names no GPU"),
        ({"devices": [PhysicalDevice("/device:GPU:0", "GPU")]}, "list_physical_devices"),
        ({"num_gpus": "0,2"}, 'devices="0,2"'),
        ({"num_gpus": -2}, "-1 for all"),
        ({"num_gpus": 1.5}, "a count"),
        ({"num_gpus": True}, "a count"),
        ({"virtual_devices": 65}, "1 to 64"),
        ({"virtual_devices": 0}, "1 to 64"),
        ({"wait": -3}, "seconds"),
        ({"wait": math.nan}, "seconds"),
        ({"dtype": "int8"}, "fp16"),
        ({"xla": "maybe"}, "auto"),
        ({"all_reduce": "tree"}, "nccl"),
        ({"peer_timeout": 0}, "above 0"),
        ({"worker_data": "mine"}, "auto, same, own"),
        ({"allowed_hosts": "a,10.0.0.0/99"}, "not a network"),
        ({"worker_hosts": "a:1,b"}, "host:port"),
        ({"distribution_strategy": "tpu"}, "mirrored"),
        ({"xla": True, "enable_xla": False}, "contradicts"),
    ],
    ids=repr,
)
def test_bad_values_say_what_to_type(arguments, advice):
    with pytest.raises(tfmulti.Error) as caught:
        resolve(**arguments)
    assert advice in str(caught.value)


@pytest.mark.parametrize(
    ("typed", "policy"),
    [
        *[(name, "mixed_float16") for name in ("fp16", "FP16", "mixed_float16", np.float16)],
        *[(name, "mixed_bfloat16") for name in ("bf16", "bfloat16", "mixed-bfloat16")],
        *[(name, "float32") for name in ("fp32", "tf.float32", np.dtype("float32"))],
    ],
)
def test_dtypes_become_policies(typed, policy):
    assert resolve(dtype=typed).dtype == policy


def test_argument_beats_flag_beats_variable(registry, monkeypatch):
    assert resolve() == Settings()
    monkeypatch.setenv("TFMULTI_VIRTUAL_DEVICES", "2")
    monkeypatch.setenv("TFMULTI_SYNC_BATCH_NORM", "0")
    monkeypatch.setenv("TFMULTI_DTYPE", "")
    tfmulti.define_flags(registry)
    assert resolve() == Settings(virtual_devices=2, sync_batch_norm=False)  # never parsed
    parsed(registry, "--virtual_devices=3", "--sync_batch_norm")
    assert resolve() == Settings(virtual_devices=3)
    assert resolve(virtual_devices=4, sync_batch_norm=None) == Settings(virtual_devices=4)
    assert registry.virtual_devices == 3


def test_devices_and_num_gpus_override_each_other(registry, monkeypatch):
    monkeypatch.setenv("TFMULTI_NUM_GPUS", "1")
    assert resolve() == Settings(max_gpus=1)
    assert resolve(devices="0,2") == Settings(devices=ZERO_AND_TWO)
    parsed(registry, "--devices=0,2")
    assert resolve(num_gpus=3) == Settings(num_gpus=3)


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("TFMULTI_NUM_GPUS", "two")
    with pytest.raises(tfmulti.Error, match="TFMULTI_NUM_GPUS='two'"):
        resolve()


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--wait", {"wait": math.inf}),
        ("--wait=1", {"wait": 1}),
        ("--nowait", {}),
        ("--xla=auto", {}),
        ("--noxla", {"xla": False}),
        ("--enable_xla", {"xla": True}),
        ("--all_reduce_alg=ring", {"all_reduce": "ring"}),
        ("--all_reduce_alg=hierarchical_copy", {"all_reduce": "one_device"}),
        ("--loss_scale=128", {"loss_scale": 128}),
        ("--loss_scale=dynamic", {"loss_scale": "dynamic"}),
        ("--num_packs=2", {"num_packs": 2}),
        ("--allowed_hosts=a, 10.0.0.1/8,", {"allowed_hosts": ("a", "10.0.0.1/8")}),
        ("--worker_hosts=a:1, b:2,", {"worker_hosts": ("a:1", "b:2")}),
        ("--task_index=-1", {}),
        ("--task_index=0", {"task_index": 0}),
        ("--distribution_strategy=Off", {"distribution_strategy": "off"}),
    ],
)
def test_flags_also_survive_a_flag_file(registry, flag, expected):
    parsed(registry, flag)
    assert resolve() == Settings(**expected)
    parsed(absl_flags.FlagValues(), *registry.flags_into_string().splitlines())
    assert hash(resolve()) == hash(Settings(**expected))


@pytest.mark.parametrize("ours_first", [False, True])
def test_a_scripts_own_flag_is_neither_replaced_nor_read(registry, ours_first):
    if ours_first:
        tfmulti.define_flags(registry)
    absl_flags.DEFINE_string("num_gpus", "mine", "The script's.", flag_values=registry)
    parsed(registry, "--num_gpus=7", "--dtype=fp16")
    assert registry.num_gpus == "7"
    assert resolve() == Settings(dtype="mixed_float16")


def test_every_option_sets_a_setting():
    assert {option.sets or option.name for option in OPTIONS} == set(vars(Settings())) - {
        "max_gpus"
    }


SCRIPT = """
import sys
from absl import app
import tfmulti
from tfmulti.config import settings
from tfmulti.log import logger

def main(argv):
    logger.info("Using the CPU")
    assert "tensorflow" not in sys.modules
    try:
        settings.resolve(xla="maybe")
    except tfmulti.Error:
        print("caught")
    settings.resolve(virtual_devices=argv[1])
    raise KeyError("a bug")
"""


def run(script, *argv):
    command = [sys.executable, "-c", script, *argv]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("define", ["", "tfmulti.define_flags()"])
def test_an_absl_script_gets_a_message_and_no_traceback(define):
    result = run(f"{SCRIPT}\n{define}\napp.run(main)", "99")
    assert (result.returncode, result.stdout) == (1, "caught\n")
    assert "1 to 64" in result.stderr
    assert "Traceback" not in result.stderr
    assert result.stderr.count("Using the CPU") == 1


@pytest.mark.parametrize(
    "start",
    [
        "tfmulti.define_flags(); app.run(main)",
        "main(sys.argv)",
        "import logging; logging.basicConfig(); main(sys.argv)",
    ],
)
def test_the_start_up_line_appears_once_and_bugs_keep_their_traceback(start):
    result = run(f"{SCRIPT}\n{start}", "2")
    assert result.stderr.count("Using the CPU") == 1
    assert "Traceback" in result.stderr
    assert "a bug" in result.stderr
