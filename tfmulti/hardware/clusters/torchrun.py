"""The processes of PyTorch's `torchrun`. Its variables count them, but name only the first host."""

from collections.abc import Mapping

from tfmulti.errors import RequestError

SIZE = "WORLD_SIZE"


def is_rank(environment: Mapping[str, str]) -> bool:
    """Whether `torchrun`, or a launcher that sets the same variables, started several processes."""
    return _number(environment, SIZE) > 1 and environment.get("RANK", "").strip().isdecimal()


def has_siblings(environment: Mapping[str, str]) -> bool:
    """Whether `torchrun` made several processes of what `srun` or `mpirun` counts as one."""
    is_torchrun = is_rank(environment) and "TORCHELASTIC_RUN_ID" in environment
    return is_torchrun and _number(environment, "LOCAL_WORLD_SIZE") > 1


def rank(environment: Mapping[str, str], listed: int) -> int:
    """This process's place among the `listed` workers."""
    if listed != _number(environment, SIZE):
        raise RequestError(
            f"--worker_hosts lists {listed} workers, and torchrun started {environment[SIZE]} "
            "processes. List one host:port for each, in the order of their ranks."
        )
    return _number(environment, "RANK")


def sharers(environment: Mapping[str, str]) -> tuple[int, int]:
    """This process's place among those of its host, which are all shown the same GPUs."""
    return _number(environment, "LOCAL_RANK"), _number(environment, "LOCAL_WORLD_SIZE") or 1


def refusal(environment: Mapping[str, str]) -> RequestError:
    """For ranks that would each train alone, and each write files as the chief."""
    return RequestError(
        f"RANK and {SIZE} make this process {environment['RANK']} of {environment[SIZE]}, as under "
        "torchrun, but do not say where the others are. List one host:port for each rank, as in "
        "TFMULTI_WORKER_HOSTS=a:2222,b:2222, or on one machine use `tfmulti launch --workers N`. "
        "For processes that train alone, set TFMULTI_DISTRIBUTION_STRATEGY=mirrored."
    )


def _number(environment: Mapping[str, str], name: str) -> int:
    text = environment.get(name, "").strip()
    return int(text) if text.isdecimal() else 0
