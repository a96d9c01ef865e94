"""The secret that a job's workers share: from `TFMULTI_SECRET`, else a file in the home folder."""

import contextlib
import hashlib
import ipaddress
import json
import os
import secrets
import shlex
import socket
import time
from collections.abc import Mapping
from pathlib import Path

from tfmulti.errors import RequestError
from tfmulti.hardware.clusters.cluster import Cluster
from tfmulti.log import logger

VARIABLE = "TFMULTI_SECRET"
FILE = "~/.tfmulti_secret"
HOW_TO_GIVE = (
    f"Set {VARIABLE} to the same long random text on every worker, such as the output of "
    "`openssl rand -hex 32`. To do without, and let whoever reaches a worker run code as you, set "
    "TFMULTI_ALLOWED_HOSTS=all on every worker."
)

_SHORTEST = 16  # characters
_ROUNDS = 200_000  # of PBKDF2, which make each guess at a weak secret cost as many hashes
_WRITING = 10.0  # seconds that another worker gets to fill the file that it has just made


def new() -> str:
    """A secret that cannot be guessed."""
    return secrets.token_hex(32)


def keys(cluster: Cluster, environment: Mapping[str, str]) -> tuple[tuple[bytes, ...], str]:
    """The key that this worker shares with each worker, and where the secret comes from.

    A key holds for one list of addresses. Otherwise, whoever took a worker's port could pass the
    proofs that arrive there on to another job of the same user.
    """
    if cluster.keys:
        return cluster.keys, cluster.source
    job = list(cluster.addresses)
    if text := environment.get(VARIABLE, "").strip():
        origin = VARIABLE
        if len(text) < _SHORTEST:
            logger.warning(
                "%s has fewer than %d characters, so it can be guessed. Use the output of "
                "`openssl rand -hex 32`.",
                VARIABLE,
                _SHORTEST,
            )
    else:
        text, origin = _from_home(), f"{FILE} on {socket.gethostname()}"
        if any(map(_is_loopback, cluster.hosts)):  # the same list is another job on another host
            job.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    key = hashlib.pbkdf2_hmac("sha256", os.fsencode(text), json.dumps(job).encode(), _ROUNDS)
    return (key,) * len(cluster.addresses), origin


def _from_home() -> str:
    path = os.path.expanduser(FILE)
    try:
        if not os.path.isabs(path):
            raise OSError("this user has no home folder")
        with contextlib.suppress(FileExistsError):
            _create(path)
        deadline = time.monotonic() + _WRITING
        while not (text := _read(path)) and time.monotonic() < deadline:
            time.sleep(0.05)
        if len(text) < _SHORTEST:
            raise OSError(f"it has fewer than {_SHORTEST} characters. Delete it to get a new one")
    except OSError as error:
        raise RequestError(
            f"The workers need a secret, but {VARIABLE} is not set and {path} cannot hold one: "
            f"{error.strerror or error}. {HOW_TO_GIVE}"
        ) from None
    return text


def _create(path: str) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "w") as file:
            print(new(), file=file)
    except BaseException:
        os.unlink(path)
        raise


def _read(path: str) -> str:
    if os.lstat(path).st_uid != os.geteuid():  # a link too, which could lead to a known text
        raise OSError("it belongs to another user")
    with open(path, "rb") as file:
        state = os.fstat(file.fileno())
        if state.st_uid != os.geteuid():
            raise OSError("it belongs to another user")
        if state.st_mode & 0o077:
            raise OSError(f"other users may open it. To get a new one, run: rm {shlex.quote(path)}")
        return os.fsdecode(file.read()).strip()


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower().startswith("localhost")
    return address.is_loopback or address.is_unspecified
