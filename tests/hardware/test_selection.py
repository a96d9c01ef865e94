from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tfmulti
from tfmulti.config.settings import combine
from tfmulti.hardware import numbering
from tfmulti.hardware.gpus import GIB, Gpu, Process
from tfmulti.hardware.selection import Shortage, select

IDLE = {}
BUSY = {"load": 97, "memory_used": 9 * GIB}
FULL = {"memory_used": 15 * GIB}
CLAIMED = {"holder": Process(4711, command="train.py")}
OWN = {"own": True, **BUSY}


def machine(*states, mask=None):
    idle = {"load": 0, "memory_used": 0, "memory_total": 16 * GIB}
    gpus = [Gpu(i, f"GPU-a{i}b", number=i, **{**idle, **state}) for i, state in enumerate(states)]
    return numbering.inventory(gpus, numbering.cuda_order(gpus, by_bus=False), mask)


def plan(inventory, cap=None, **arguments):
    return select(combine(arguments, {}, {"num_gpus": cap}), inventory)


def chosen(inventory, **arguments):
    return [gpu.index for gpu in plan(inventory, **arguments).gpus]


@pytest.mark.parametrize(
    ("states", "request_", "expected"),
    [
        ([IDLE, BUSY, CLAIMED, IDLE, FULL], {}, [0, 3]),
        ([IDLE, BUSY, CLAIMED, IDLE], {"num_gpus": -1}, [0, 3]),
        ([{"load": 19}, {"load": 20}], {}, [0]),
        ([{"memory_used": 4 * GIB}, {"memory_used": 4 * GIB - 1}], {}, [1]),
        ([{"load": 9}, {"load": 3}, {"load": 5}], {"num_gpus": 2}, [1, 2]),
        ([{"memory_used": GIB}, IDLE], {"num_gpus": 1}, [1]),
        ([IDLE] * 4, {"cap": "2"}, [0, 1]),
        ([IDLE, BUSY], {"cap": "4"}, [0]),
        ([], {"cap": "4"}, []),
        ([IDLE] * 4, {"cap": "2", "num_gpus": 3}, [0, 1, 2]),
        ([IDLE] * 4, {"devices": "3,0-1"}, [3, 0, 1]),
        ([IDLE] * 4, {"devices": "GPU-A2"}, [2]),
        ([IDLE] * 4, {"devices": "0,2", "num_gpus": 2}, [0, 2]),
        ([IDLE, BUSY], {"devices": "all"}, [0, 1]),
        ([IDLE], {"devices": "cpu"}, []),
        ([IDLE], {"num_gpus": 0}, []),
        ([BUSY, IDLE, IDLE], {"virtual_devices": 2}, [1]),
        ([BUSY, IDLE, IDLE], {"distribution_strategy": "one_device"}, [1]),
        ([IDLE, OWN, OWN], {}, [1, 2]),
        ([IDLE, OWN, IDLE], {"num_gpus": 1}, [1]),
        ([IDLE, OWN], {"num_gpus": -1}, [0, 1]),
        ([{"load": None, "memory_used": None}, IDLE], {}, [1]),
        ([{"load": None}, IDLE], {"num_gpus": 1}, [1]),
        ([{"memory_used": None, "processes": (Process(9),)}, IDLE], {}, [1]),
        ([{"exclusive": True, "processes": (Process(9),)}, IDLE], {}, [1]),
        ([{"load": None, "memory_used": None, "monitored": False}] * 2, {}, [0, 1]),
    ],
)
def test_choice(states, request_, expected):
    assert chosen(machine(*states), **request_) == expected


def test_with_none_free_the_least_loaded_unclaimed_gpu_is_shared():
    result = plan(machine(CLAIMED, BUSY, {"load": 40}, FULL))
    assert [gpu.index for gpu in result.gpus] == [2]
    assert "No GPU is free" in result.warnings[0]
    for inventory, wait in [(machine(CLAIMED, CLAIMED), False), (machine(BUSY), True)]:
        with pytest.raises(Shortage):
            plan(inventory, wait=wait)


def test_naming_a_taken_gpu_warns_or_waits():
    busy, claimed = plan(machine(BUSY, CLAIMED), devices="0,1").warnings
    assert "97% load" in busy
    assert "pid 4711" in claimed
    with pytest.raises(Shortage, match="pid 4711"):
        plan(machine(IDLE, CLAIMED), devices="0,1", wait=True)


def test_a_shortage_says_who_holds_what():
    with pytest.raises(Shortage) as caught:
        plan(machine(BUSY, IDLE, CLAIMED, IDLE), num_gpus=4)
    assert str(caught.value).splitlines() == [
        "Asked for 4 GPUs, but 2 are free: 1, 3.",
        "  0  busy: 97% load, 9.0 of 16 GiB used",
        "  2  claimed by pid 4711 (train.py)",
        "Pass num_gpus=2, or wait=True to queue for them.",
    ]


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"devices": "0,5"}, "no GPU 5"),
        ({"devices": "0,0"}, "named twice"),
        ({"devices": "1,GPU-a1"}, "named twice"),
        ({"devices": "1-0"}, "Type 0-1"),
        ({"devices": "0-99999999999999999999"}, "no GPU 2"),
        ({"devices": "GPU-a"}, "fits several"),
        ({"devices": "GPU-f"}, "no GPU GPU-f"),
        ({"num_gpus": 3}, "Pass num_gpus=2"),
        ({"devices": "0", "num_gpus": 2}, "contradict"),
        ({"devices": "0", "num_gpus": 0}, "contradict"),
        ({"devices": "cpu", "num_gpus": 1}, "contradict"),
        ({"devices": "0,1", "virtual_devices": 2}, "one GPU"),
        ({"num_gpus": 2, "distribution_strategy": "off"}, "one GPU"),
    ],
)
def test_what_waiting_cannot_mend_is_refused_with_what_exists(request_, cause):
    with pytest.raises(tfmulti.Error) as caught:
        plan(machine(IDLE, IDLE), wait=True, **request_)
    assert not isinstance(caught.value, Shortage)
    assert cause in str(caught.value)
    assert "2 GPUs: 0, 1" in str(caught.value)


@pytest.mark.parametrize(
    ("mask", "expected", "warns"),
    [
        ("", [], False),
        ("-1", [], False),
        ("3,1", [3, 1], False),
        ("3, 1,", [3, 1], False),
        ("2,-1,0", [2], False),
        ("2,7,0", [2], True),
        ("[0,1]", [], True),
        ("1,1", [], True),
        ("GPU-a3,GPU-a0b", [3, 0], False),
        ("GPU-a", [], True),
    ],
)
def test_the_mask(mask, expected, warns):
    result = plan(machine(*[IDLE] * 4, mask=mask))
    assert [gpu.index for gpu in result.gpus] == expected
    assert bool(result.warnings) == warns


def test_numbers_count_within_the_mask_which_is_never_widened():
    inventory = machine(*[IDLE] * 4, mask="3,1")
    assert chosen(inventory, devices="0") == [3]
    for request in ({"devices": "3"}, {"devices": "GPU-a0"}, {"num_gpus": 3}):
        with pytest.raises(tfmulti.Error, match="CUDA_VISIBLE_DEVICES=3,1"):
            plan(inventory, **request)


def test_cuda_counts_the_fastest_gpu_first():
    fast = {"name": "A100", "capability": (8, 0)}
    assert [gpu.ordinal for gpu in machine(IDLE, fast, IDLE).gpus] == [1, 0, 2]
    assert chosen(machine(IDLE, fast), devices="0") == [0]
    assert chosen(machine(IDLE, fast), devices="/physical_device:GPU:0") == [1]
    assert chosen(machine(IDLE, fast, mask="0")) == [1]


def test_another_users_command_cannot_steer_the_terminal():
    gpu = replace(machine(IDLE).gpus[0], holder=Process(1, command="a\x1b[2J\nb"))
    assert gpu.state == r"claimed by pid 1 (a\x1b[2J\nb)"


@given(
    states=st.lists(st.sampled_from([IDLE, BUSY, FULL, CLAIMED, {"load": None}]), max_size=6),
    inside=st.none() | st.lists(st.integers(0, 5), unique=True),
    wanted=st.none() | st.integers(-1, 6),
)
def test_no_count_takes_a_claimed_or_hidden_gpu(states, inside, wanted):
    inventory = machine(*states, mask=inside if inside is None else ",".join(map(str, inside)))
    counted = wanted not in (None, -1)
    free = [gpu for gpu in inventory.gpus if gpu.free]
    try:
        gpus = plan(inventory, num_gpus=wanted).gpus
    except tfmulti.Error:
        assert len(free) < wanted if counted else all(gpu.holder for gpu in inventory.gpus)
        return
    assert not any(gpu.holder for gpu in gpus)
    assert inside is None or {gpu.index for gpu in gpus} <= set(inside)
    if counted:
        assert len(set(gpus) & set(free)) == len(gpus) == wanted
