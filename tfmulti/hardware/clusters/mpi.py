"""The workers of Open MPI's `mpirun`. Its variables name no hosts, so the ranks tell each other."""

import collections
import contextlib
import dataclasses
import functools
import ipaddress
import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from tfmulti.errors import Error, RequestError
from tfmulti.hardware.clusters import mpi_gather
from tfmulti.hardware.clusters.key_exchange import KeyPair
from tfmulti.log import logger

SIZE = "OMPI_COMM_WORLD_SIZE"
_RANK = "OMPI_COMM_WORLD_RANK"
_LIBRARY = "libmpi.40.dylib" if sys.platform == "darwin" else "libmpi.so.40"  # Open MPI 3 to 5
_INSTEAD = (
    "To do without MPI's help, name the workers: mpirun -x TFMULTI_WORKER_HOSTS=a:2222,b:2222. "
    "For ranks that train alone, pass -x TFMULTI_DISTRIBUTION_STRATEGY=mirrored."
)


@dataclasses.dataclass(frozen=True)
class Rank:
    """What a rank tells the others of itself."""

    hostname: str
    interfaces: Sequence[str]  # as in 10.0.0.5/24, with the address of the host's name first
    port: int
    visible: str | None = None  # CUDA_VISIBLE_DEVICES
    public_key: int = 0

    @property
    def host(self) -> tuple[str, ...]:
        """Containers can share a name, and hosts can share the address of a private bridge."""
        return (self.hostname, *self.interfaces)


def is_rank(environment: Mapping[str, str]) -> bool:
    """Whether `mpirun` started this process."""
    return bool(environment.get(SIZE, "").strip())


def place(environment: Mapping[str, str]) -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    given = [environment.get(name, "").strip() for name in (_RANK, SIZE)]
    if not all(map(str.isdecimal, given)) or int(given[0]) >= int(given[1]):
        raise RequestError(
            f"This looks like a rank of mpirun, but {_RANK} is {given[0]!r} and {SIZE} is "
            f"{given[1]!r}. Unset {SIZE}, or pass --worker_hosts and --task_index."
        )
    return int(given[0]), int(given[1])


def addresses(ranks: Sequence[Rank]) -> tuple[str, ...]:
    """Where each rank listens: on a subnet that all hosts are on, if there is one."""
    own = _own_interfaces(ranks)
    if len(own) == 1:
        return tuple(f"127.0.0.1:{rank.port}" for rank in ranks)
    subnets = [[interface.network for interface in listed] for listed in own.values()]
    common = [subnet for subnet in subnets[0] if all(subnet in theirs for theirs in subnets)]
    names = {}
    for host, listed in own.items():
        best = next(
            (interface for interface in listed if not common or interface.network == common[0]),
            None,
        )
        names[host] = host[0] if not best else f"[{best.ip}]" if best.version == 6 else str(best.ip)
    return tuple(f"{names[rank.host]}:{rank.port}" for rank in ranks)


def sources(ranks: Sequence[Rank]) -> tuple[str, ...]:
    """Every address that a rank may connect from."""
    own = _own_interfaces(ranks)
    return tuple(
        str(interface.ip) for listed in own.values() for interface in listed if len(own) > 1
    )


def sharers(ranks: Sequence[Rank], rank: int) -> tuple[int, int]:
    """A rank's place among those that are shown the same GPUs, and how many they are."""
    views = [(other.host, other.visible) for other in ranks]
    return views[:rank].count(views[rank]), views.count(views[rank])


def _own_interfaces(
    ranks: Sequence[Rank],
) -> dict[tuple[str, ...], list[ipaddress.IPv4Interface | ipaddress.IPv6Interface]]:
    """For each host, less those that several have, such as Docker's bridge."""
    hosts = {rank.host: list(map(ipaddress.ip_interface, rank.interfaces)) for rank in ranks}
    owners = collections.Counter(interface.ip for listed in hosts.values() for interface in listed)
    return {host: [e for e in listed if owners[e.ip] == 1] for host, listed in hosts.items()}


class Rendezvous:
    """A rank can start MPI only once, so the answer is kept."""

    def __init__(self) -> None:
        self._ranks: list[Rank] = []
        self.keys: tuple[bytes, ...] = ()  # what this rank shares with each, once they have met

    def ranks(self, environment: Mapping[str, str], timeout: float) -> list[Rank]:
        """Wait for all ranks, and return them in order."""
        if not self._ranks:
            _warn_of_binding(environment)
            with socket.create_server(("127.0.0.1", 0)) as held:
                visible = environment.get("CUDA_VISIBLE_DEVICES")
                pair, port = KeyPair(), held.getsockname()[1]
                own = Rank(socket.gethostname(), _interfaces(), port, visible, pair.public)
                told = _all_gather(json.dumps(dataclasses.asdict(own)), environment, timeout)
            ranks = [Rank(**json.loads(text)) for text in told]
            self.keys = tuple(pair.shared_with(rank.public_key) for rank in ranks)
            self._ranks = ranks
        return self._ranks


def _all_gather(text: str, environment: Mapping[str, str], timeout: float) -> list[str]:
    if (mpi4py := sys.modules.get("mpi4py.MPI")) and mpi4py.Is_initialized():
        return list(mpi4py.COMM_WORLD.allgather(text))
    count = place(environment)[1]
    command = [sys.executable, "-I", "-S", mpi_gather.__file__, _library(), str(count)]
    run = functools.partial(subprocess.run, stdout=subprocess.PIPE, text=True, errors="replace")
    try:
        ended = run(command, input=text, env=environment, timeout=timeout)
    except subprocess.TimeoutExpired:
        raise Error(
            f"Waited {timeout:g} s for the {count} ranks of mpirun to reach tfmulti.scope(). To "
            "wait longer, set TFMULTI_PEER_TIMEOUT. If all have reached it, MPI cannot connect "
            f"them: name the interface, as in mpirun --mca btl_tcp_if_include eth0. {_INSTEAD}"
        ) from None
    if ended.returncode:
        raise RequestError(
            "Cannot ask Open MPI for the other ranks' hosts; its own message is above. "
            f"{_LIBRARY} must be on LD_LIBRARY_PATH, and each rank can start MPI only once, so "
            f"give each script an mpirun of its own. {_INSTEAD}"
        )
    return list(json.loads(ended.stdout.splitlines()[-1]))


def _library() -> str:
    """The one that was installed with `mpirun`, else the system's."""
    mpirun = shutil.which("mpirun")
    beside = Path(mpirun).resolve().parent.parent.glob(f"lib*/{_LIBRARY}") if mpirun else ()
    return str(next(iter(beside), _LIBRARY))


def _interfaces() -> list[str]:
    named: list[str] = []
    with contextlib.suppress(OSError):
        named = socket.gethostbyname_ex(socket.gethostname())[2]
    found, states = [], psutil.net_if_stats()
    for name, entries in psutil.net_if_addrs().items():
        is_up = name not in states or states[name].isup
        for entry in entries:
            if is_up and entry.family in (socket.AF_INET, socket.AF_INET6) and entry.netmask:
                bits = int(ipaddress.ip_address(entry.netmask)).bit_count()
                found.append(ipaddress.ip_interface(f"{entry.address.partition('%')[0]}/{bits}"))
    found.sort(key=lambda each: (str(each.ip) not in named, each.version))
    return [
        str(interface)
        for interface in found
        if not (interface.is_loopback or interface.is_link_local)
    ]


def _warn_of_binding(environment: Mapping[str, str]) -> None:
    if sys.platform != "linux" or place(environment)[0]:
        return
    local = environment.get("OMPI_COMM_WORLD_LOCAL_SIZE", "1")
    cpus, everywhere = len(os.sched_getaffinity(0)), os.cpu_count() or 1
    is_bound = "OMPI_MCA_orte_bound_at_launch" in environment or cpus <= 2
    if is_bound and local.isdecimal() and cpus * int(local) < everywhere:
        logger.warning(
            "This rank may use %d of the machine's %d CPUs, which can starve its GPUs of input. "
            "mpirun binds each rank to a core or a socket, unless it is given --bind-to none.",
            cpus,
            everywhere,
        )
