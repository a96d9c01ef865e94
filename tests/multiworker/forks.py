"""Start workers as forks of one process that has imported TensorFlow, since that takes longest."""

import contextlib
import ctypes
import importlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
from pathlib import Path

from tests.multiworker import kit
from tests.null_driver import eventually
from tfmulti.hardware.clusters import secret

CLONE_NEWNET = 0x40000000


class Worker:
    def __init__(self, folder, index):
        self.folder, self.index = folder, index

    def file(self, kind):
        return self.folder / f"worker-{self.index}.{kind}"

    @property
    def output(self):
        return self.file("log").read_text(errors="replace")

    def wait(self):
        eventually(self.file("code").exists, 600)
        return int(self.file("code").read_text())

    def result(self, name):
        """What a scenario returned, once it has."""
        file = self.folder / f"{name}.{self.index}.pickle"
        eventually(lambda: file.exists() or self.file("code").exists(), 600)
        assert file.exists(), self.output[-6000:]
        return pickle.loads(file.read_bytes())

    def kill(self):
        eventually(self.file("pid").exists, 600)
        if not self.file("code").exists():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(self.file("pid").read_text()), signal.SIGKILL)


class Forks:
    def __init__(self):
        self._parent = subprocess.Popen(
            [sys.executable, "-m", __name__],
            env=kit.environment(PYTHONUNBUFFERED="1", TFMULTI_SECRET=secret.new()),
            stdin=subprocess.PIPE,
            bufsize=0,
        )

    def close(self):
        self._parent.communicate()

    @contextlib.contextmanager
    def workers(self, folder, addresses, scenarios, namespaces=None, **variables):
        """One worker for each address, with nobody to end the rest when one fails."""
        folder.mkdir(exist_ok=True)
        workers = [Worker(folder, index) for index in range(len(addresses))]
        for index in range(len(addresses)):
            place = {"TFMULTI_WORKER_HOSTS": ",".join(addresses), "TFMULTI_TASK_INDEX": str(index)}
            namespace = namespaces and namespaces[index]
            request = [str(folder), index, scenarios, place | variables, namespace]
            self._parent.stdin.write(json.dumps(request).encode() + b"\n")
        try:
            yield workers
        finally:
            for worker in workers:
                worker.kill()


def loopback(count):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]


def _serve():
    scenarios = importlib.import_module("tests.multiworker.scenarios")
    for line in sys.stdin:
        folder, index, names, variables, namespace = json.loads(line)
        worker = Worker(Path(folder), index)
        if os.fork():
            continue
        if pid := os.fork():  # the first fork stays to note how the second ends
            kit.write_whole(worker.file("pid"), b"%d" % pid)
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            kit.write_whole(worker.file("code"), b"%d" % code)
            os._exit(0)
        with worker.file("log").open("w") as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        if namespace:
            with open(f"/run/netns/{namespace}") as handle:
                assert ctypes.CDLL(None).setns(handle.fileno(), CLONE_NEWNET) == 0
        os.chdir(folder)
        os.environ.update(variables)
        return scenarios.main(folder, *names)


if __name__ == "__main__":
    _serve()
