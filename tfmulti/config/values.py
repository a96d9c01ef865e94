"""Read one setting's value, as Python or as text. Each reader raises ValueError with what fits."""

import ipaddress
import math
import numbers
import re
from collections.abc import Callable, Mapping
from typing import cast

from tfmulti.errors import RequestError

Reader = Callable[[object], object]

_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}
_POLICIES = {
    **dict.fromkeys(("fp32", "float32"), "float32"),
    **dict.fromkeys(("fp16", "float16", "half", "mixed_float16", "mixed_fp16"), "mixed_float16"),
    **dict.fromkeys(("bf16", "bfloat16", "mixed_bfloat16", "mixed_bf16"), "mixed_bfloat16"),
}


def _word(value: object) -> str:
    return str(value).strip().strip("'\"").lower()


def _number(value: object) -> float:
    """The value as a float, or NaN, which fails every comparison."""
    try:
        return float(_word(value))
    except ValueError:
        return math.nan


def boolean(value: object) -> bool:
    if _word(value) not in _BOOLEANS:
        raise ValueError("it takes true or false")
    return _BOOLEANS[_word(value)]


def is_whole(value: object, least: float = -math.inf) -> bool:
    """Whether `value` is a whole number from `least` up, such as 8 or 8.0. True is none."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_number and float(cast(float, value)).is_integer() and cast(float, value) >= least


def whole_number(name: str, value: object, least: int = 1) -> int:
    """The argument `name` of a public function, as an int."""
    if not is_whole(value, least):
        raise RequestError(f"{name} is {value!r}. It takes a whole number from {least} up.")
    return int(cast(float, value))


def integer(low: int, high: float, takes: str) -> Callable[[object], int]:
    def read(value: object) -> int:
        number = _number(value)
        if not is_whole(number, low) or number > high:
            raise ValueError(f"it takes {takes}")
        return int(number)

    return read


def choice(*names: str, synonyms: Mapping[str, str] | None = None) -> Reader:
    meanings = {**{name: name for name in names}, **(synonyms or {})}

    def read(value: object) -> str:
        word = _word(value).replace("-", "_")
        if word not in meanings:
            raise ValueError(f"it takes one of {', '.join(meanings)}")
        return meanings[word]

    return read


def gpu_count(value: object) -> int:
    takes = 'a count of GPUs, 0 for the CPU or -1 for all. To name GPUs, pass devices="0,2"'
    return -1 if _word(value) == "all" else integer(-1, math.inf, takes)(value)


def seconds(value: object) -> float:
    if not _number(value) > 0:
        raise ValueError("it takes a number of seconds above 0")
    return _number(value)


def patience(value: object) -> float:
    """Seconds to wait, where true is for ever."""
    if _number(value) >= 0:
        return _number(value)
    if _word(value) not in _BOOLEANS:
        raise ValueError("it takes true, false or a number of seconds")
    return math.inf if _BOOLEANS[_word(value)] else 0.0


def auto_or_boolean(value: object) -> object:
    if _word(value) not in ("auto", *_BOOLEANS):
        raise ValueError("it takes auto, true or false")
    return _BOOLEANS.get(_word(value), "auto")


def policy(value: object) -> str:
    # TensorFlow's dtypes and Keras's policies have `name`, and NumPy's scalar types `__name__`.
    name = getattr(value, "__name__", None) or getattr(value, "name", value)
    word = re.sub(r"^(tf|np)\.", "", _word(name)).replace("-", "_")
    if word not in _POLICIES:
        raise ValueError("it takes fp32, fp16 (mixed_float16) or bf16 (mixed_bfloat16)")
    return _POLICIES[word]


def loss_scale(value: object) -> object:
    if _word(value) == "dynamic":
        return "dynamic"
    if not 0 < _number(value) < math.inf:
        raise ValueError("it takes dynamic or a number above 0")
    return _number(value)


def _entries(value: object) -> tuple[str, ...]:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return tuple(re.findall(r"[^\s,，]+", text))


def networks(value: object) -> tuple[str, ...]:
    found = _entries(value)
    for entry in found:
        if "/" in entry:
            try:
                ipaddress.ip_network(entry, strict=False)
            except ValueError:
                raise ValueError(
                    f"{entry!r} is not a network. It takes all, or a list such as a,10.0.0.0/8"
                ) from None
    return found


def hosts(value: object) -> tuple[str, ...]:
    found = _entries(value)
    for host in found:
        port = re.fullmatch(r".+:([0-9]{1,5})", host)
        if not port or not 0 < int(port[1]) < 2**16:
            raise ValueError(f"{host!r} is not host:port. It takes a list such as a:2222,b:2222")
        if found.count(host) > 1:
            raise ValueError(f"{host} is listed twice. Give each worker its own host or port")
    return found


def task_index(value: object) -> int | None:
    """Model Garden's scripts pass -1 for no index."""
    index = integer(-1, math.inf, "this worker's place in worker_hosts, counted from 0")(value)
    return None if index < 0 else index
