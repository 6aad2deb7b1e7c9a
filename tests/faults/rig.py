"""The processes under test, and a supervisor for them. It signals only what it started."""

import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.cluster import TIERLINE
from tierline.base.worker_commands import WORKER_ENV

STEADY_RUNNER = "steady runner"
LARGEST_CONNECTION = "Postgres's largest process"
_SAMPLE_EVERY_S = 2
_MODEL_WORKER_FREEZE_S = 7


class Rig:
    """Restarts whatever exits, and wakes whatever is frozen once the others have given it up."""

    def __init__(self, cluster, servers, runners, steady_api_port):
        self._cluster = cluster
        self._servers = servers
        self._lease_s = cluster.config["runner"]["lease"]
        worker = [sys.executable, str(cluster.folder / "site_code.py")]
        model_worker = [*worker, "model", "--config=tierline.yaml", "--tier=local"]
        self.runners = [f"runner {number + 1}" for number in range(runners)]
        steady = {
            "steady API": [*TIERLINE, "serve", "--port", str(steady_api_port)],
            "steady model worker": model_worker,
        }
        self._commands = {
            "API": [*TIERLINE, "serve", "--port", str(cluster.port)],
            "model worker": model_worker,
            **(steady if steady_api_port else {}),
            STEADY_RUNNER: [*worker, "runner", "--config=steady.yaml"],
            **{name: [*worker, "runner", "--config=tierline.yaml"] for name in self.runners},
        }
        self.processes = {}
        self.frozen_since_s = {}
        self.exits = []
        self.freezes = []
        self.memory_mib = defaultdict(list)
        self._stopping = threading.Event()
        self._supervisor = threading.Thread(target=self._supervise, daemon=True)

    def __enter__(self):
        self._supervisor.start()
        return self

    def __exit__(self, *exception):
        self._stopping.set()
        self._supervisor.join()
        for process in self.processes.values():
            process.kill()
            process.wait()

    def _start(self, name):
        with Path(self._cluster.folder, f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(
                self._commands[name],
                cwd=self._cluster.folder,
                env=self._cluster.env | WORKER_ENV,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _supervise(self):
        for name in self._commands:
            self._start(name)
        sample_at_s = 0
        while not self._stopping.wait(0.1):
            for name, process in list(self.processes.items()):
                if (status := process.poll()) is None:
                    with suppress(psutil.NoSuchProcess):
                        self._wake_when_due(name, process)
                    continue
                self.frozen_since_s.pop(name, None)
                self.exits.append(
                    {"name": name, "pid": process.pid, "status": status, "at_s": time.time()}
                )
                self._start(name)
            if time.time() > sample_at_s:
                sample_at_s = time.time() + _SAMPLE_EVERY_S
                self._sample_memory()

    def _wake_when_due(self, name, process):
        if psutil.Process(process.pid).status() != psutil.STATUS_STOPPED:
            return
        since_s = self.frozen_since_s.setdefault(name, time.time())
        freeze_s = self._lease_s + 2 if name in self.runners else _MODEL_WORKER_FREEZE_S
        if time.time() > since_s + freeze_s:
            self.freezes.append({"pid": process.pid, "since_s": since_s, "until_s": time.time()})
            process.send_signal(signal.SIGCONT)
            del self.frozen_since_s[name]

    def _sample_memory(self):
        pids = {name: process.pid for name, process in self.processes.items()}
        for name, pid in (pids | {"Redis": self._servers.redis.pid}).items():
            with suppress(psutil.Error):
                self._note_memory(name, pid and psutil.Process(pid).memory_info().rss)
        with suppress(psutil.Error):
            pid = self._servers.postgres.pid
            # Without the shared buffers, whose size is fixed.
            sizes = [child.memory_info() for child in psutil.Process(pid).children()] if pid else []
            own_bytes = [size.rss - size.shared for size in sizes]
            self._note_memory("Postgres's processes", sum(own_bytes))
            self._note_memory(LARGEST_CONNECTION, max(own_bytes, default=0))

    def _note_memory(self, name, size_bytes):
        if size_bytes:
            self.memory_mib[name].append((time.time(), size_bytes / 2**20))
