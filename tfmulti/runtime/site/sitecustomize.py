"""Python imports this before the script of `tfmulti launch`. It leaves no trace on the path."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path


def _begin() -> None:
    here = Path(__file__).parent
    sys.path.remove(str(here))
    if rest := os.environ.pop("PYTHONPATH").partition(os.pathsep)[2]:
        os.environ["PYTHONPATH"] = rest

    sys.path.append(str(here.parents[2]))  # for a checkout that is not installed
    from tfmulti.runtime import common_seed, launched

    sys.path.pop()
    if seed := os.environ.pop(common_seed.VARIABLE, None):
        common_seed.begin(int(seed))
    if os.environ.pop(launched.INIT, None):
        launched.begin()

    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):  # the one that this hides
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _begin()
