"""Train Keras models on several GPUs with one line, and learn what one GPU learns."""

import importlib
from typing import TYPE_CHECKING, Any

from tfmulti.errors import Error as Error

if TYPE_CHECKING:
    from tfmulti.flags import define_flags as define_flags
    from tfmulti.runtime.scope import scope as scope

__version__ = "0.1.0"

# Loaded on first use, so that `import tfmulti` does not import TensorFlow.
_HOMES = {
    "define_flags": "flags",
    "scope": "runtime.scope",
}

__all__ = ["Error", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tfmulti' has no attribute {name!r}")
    value = getattr(importlib.import_module(f"tfmulti.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
