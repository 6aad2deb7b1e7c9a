"""Test hosts: network namespaces on one bridge, each with its own hostname and process ids.

The bridge has a namespace of its own, which the test enters, so the machine's network is never
changed or reached. No namespace has a name: each lasts as long as the process that holds it.
"""

import ctypes
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.cluster import eventually

HUB_ADDRESS = "10.0.0.1"
SUBNET = "10.0.0.0/24"
_HUB_MAC = "02:00:00:00:00:01"
_CLONE_NEWNET = 0x40000000
_SYSTEM_SCRIPT = Path(__file__).parents[2] / "scripts" / "lib" / "system.sh"
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


def why_no_namespaces():
    if sys.platform != "linux" or os.geteuid() != 0:
        return "namespaces need root on Linux"
    if missing := [name for name in ("unshare", "nsenter", "setpriv") if not shutil.which(name)]:
        return f"namespaces need util-linux's {missing[0]}"
    probe = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "true"]
    tried = subprocess.run(probe, capture_output=True, text=True)
    return f"namespaces cannot be made here: {tried.stderr.strip()}" if tried.returncode else None


def named(hostname):
    """What to put before a command, so that it runs under this hostname."""
    script = 'echo "$0" >/proc/sys/kernel/hostname && exec "$@"'
    return ["unshare", "--uts", "sh", "-c", script, hostname]


@contextmanager
def private_network():
    """Until it ends, this thread and all that it starts are at HUB_ADDRESS."""
    if why := why_no_namespaces():
        pytest.skip(why)
    _ensure_iproute2()
    with ExitStack() as cleanup:
        home = cleanup.enter_context(Path("/proc/thread-self/ns/net").open("rb"))
        _libc("unshare", _CLONE_NEWNET)
        cleanup.callback(_libc, "setns", home.fileno(), _CLONE_NEWNET)
        try:
            _ip(
                "link set lo up",
                f"link add name hub address {_HUB_MAC} up type bridge",
                f"address add {HUB_ADDRESS}/24 dev hub",
            )
        except subprocess.CalledProcessError as error:
            pytest.skip(f"this kernel makes no bridge: {error.stderr.strip()}")
        yield
        _await_vacant(Path("/proc/thread-self/ns/net").readlink())


class Hosts(ExitStack):
    """For use in a `private_network`. Leaving it removes the hosts, and kills what runs there."""

    _count = 1

    def add(self, hostname):
        self._count += 1
        return Host(hostname, self._count, self)


class Host:
    def __init__(self, hostname, number, cleanup):
        self.hostname = hostname
        self.address = f"10.0.0.{number}"
        self._port = f"port{number}"
        self._cleanup = cleanup
        # It ends when its input does, so also when the test is killed.
        holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert holder.stdout.readline()
        network = Path(f"/proc/{holder.pid}/ns/net")
        # Open, so that no new namespace gets its number before the check.
        cleanup.enter_context(network.open("rb"))
        cleanup.callback(_await_vacant, network.readlink())
        cleanup.enter_context(holder)
        self._enter = ["nsenter", "--target", str(holder.pid), "--net"]
        mac = f"02:00:00:00:00:{number:02x}"
        # With fixed neighbours no failed ARP gives a cut away: packets just vanish.
        _ip(
            f"link add name {self._port} type veth peer name eth0 address {mac} netns {holder.pid}",
            f"link set {self._port} master hub up",
            f"neighbour add {self.address} lladdr {mac} dev hub",
        )
        _ip(
            "link set lo up",
            "link set eth0 up",
            f"address add {self.address}/24 dev eth0",
            f"neighbour add {HUB_ADDRESS} lladdr {_HUB_MAC} dev eth0",
            within=self._enter,
        )

    def start(self, command, log, **options):
        """It is process 1 there, as in a pod, so hosts of one name give their workers one name."""
        alone = ["unshare", "--pid", "--mount-proc", "--kill-child"]
        # So that a test which is killed leaves no host behind.
        alone = ["setpriv", "--pdeathsig", "KILL", *alone]
        with log.open("a") as output:
            parent = subprocess.Popen(
                [*self._enter, *named(self.hostname), *alone, *command],
                stdout=output,
                stderr=output,
                start_new_session=True,
                **options,
            )
        self._cleanup.enter_context(parent)
        self._cleanup.callback(parent.kill)
        return Process(parent, log)

    def cut(self):
        _ip(f"link set {self._port} nomaster")

    def mend(self):
        _ip(f"link set {self._port} master hub")


class Process:
    def __init__(self, parent, log):
        self._parent = parent
        self._log = log
        self.poll, self.wait, self.kill = parent.poll, parent.wait, parent.kill
        self.stdin = parent.stdin

    def terminate(self):
        [child] = eventually(psutil.Process(self._parent.pid).children)
        child.terminate()

    def log(self):
        return self._log.read_text()


def _await_vacant(network):
    """Fails if another process stays there, since that would keep the namespace in being."""

    def is_vacant():
        for pid in set(psutil.pids()) - {os.getpid()}:
            with suppress(OSError):
                if Path(f"/proc/{pid}/ns/net").readlink() == network:
                    return False
        return True

    eventually(is_vacant, 30)


def _ensure_iproute2():
    if not shutil.which("ip", path=_PATH):
        if not (shutil.which("apt-get") or shutil.which("dnf")):
            pytest.skip("iproute2 is missing, and there is no apt-get or dnf to install it")
        install = ["bash", "-c", 'source "$0" && install_system iproute2', _SYSTEM_SCRIPT]
        subprocess.run(install, check=True)


def _ip(*commands, within=()):
    argv = [*within, shutil.which("ip", path=_PATH), "-batch", "-"]
    subprocess.run(argv, input="\n".join(commands), check=True, capture_output=True, text=True)


def _libc(function, *arguments):
    # Python has these only from 3.12.
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function} failed")
