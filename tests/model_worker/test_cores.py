"""Reading the processor, and claiming its cores."""

import logging
import os
import subprocess
import sys

import pytest

from tests.support.cluster import clean_environment, local_tier
from tests.support.pools import learned_tier
from tierline.base.errors import ConfigError
from tierline.engines.registry import ConfigFile
from tierline_workers.model_worker.cores import (
    PIN_CORES,
    CoreClaim,
    choose_waiting,
    claim_for_tier,
    default_threads,
)
from tierline_workers.model_worker.processor import Core, Processor, read_processor, this_processor

CLAIMANT = """
import os, sys, threading
from pathlib import Path
from tierline_workers.model_worker.cores import CoreClaim
from tierline_workers.model_worker.processor import this_processor

earlier = threading.Thread(target=threading.Event().wait, daemon=True)
earlier.start()
claim = CoreClaim(this_processor(), Path(sys.argv[1]))
claim.take(1)
print(*sorted(os.sched_getaffinity(earlier.native_id)), flush=True)
input()
claim.release()
print(*sorted(os.sched_getaffinity(earlier.native_id)), flush=True)
"""


def machine(root, files=None, ipc=4026531839):
    """Two packages of two cores, with CPU n + 4 the hyperthread of CPU n."""
    files = dict(files or {})
    for cpu in range(8):
        topology = f"sys/devices/system/cpu/cpu{cpu}/topology"
        files[f"{topology}/thread_siblings_list"] = f"{cpu % 4},{cpu % 4 + 4}\n"
        files[f"{topology}/physical_package_id"] = f"{cpu % 4 // 2}\n"
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / "proc/self/ns").mkdir(parents=True)
    (root / "proc/self/ns/ipc").symlink_to(f"ipc:[{ipc}]")
    return root


def cores(count, packages=1, **more):
    each = [Core(n * packages // count, n, frozenset({n})) for n in range(count)]
    # Else the claims would pin the tests to cores that may not exist.
    return Processor(tuple(each), **{"is_pinnable": False} | more)


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    kept = {k: v for k, v in os.environ.items() if "OMP_" not in k and k != PIN_CORES}
    monkeypatch.setattr(os, "environ", kept)


def test_hyperthreads_are_one_core_whichever_are_allowed(tmp_path):
    root = machine(tmp_path)
    whole = read_processor(root, range(8))
    assert (whole.usable_cores, whole.is_in_container) == (4, False)
    assert read_processor(root, {1, 5, 6}).cores == (Core(0, 1, {1, 5}), Core(1, 2, {6}))


@pytest.mark.parametrize(
    ("group", "files", "usable_cores"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/a/b", {"a/cpu.max": "300000 100000\n", "a/b/cpu.max": "max 100000\n"}, 3),
        ("0::/", {"cpu.max": "1600000 100000\n"}, 4),
        *(
            (
                "3:cpu,cpuacct:/docker/unseen\n2:cpuset:/",
                {"cpu,cpuacct/cpu.cfs_quota_us": quota, "cpu,cpuacct/cpu.cfs_period_us": "100000"},
                usable_cores,
            )
            for quota, usable_cores in [("200000\n", 2), ("-1\n", 4)]
        ),
    ],
)
def test_a_quota_limits_the_cores(tmp_path, group, files, usable_cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    root = machine(tmp_path, files | {"proc/self/cgroup": group})
    assert read_processor(root, range(8)).usable_cores == usable_cores


def test_default_threads_share_what_the_others_leave():
    tiers = {
        "set": local_tier(threads=3, instances=2),
        "learned": learned_tier(threads=None),
        "a": local_tier(threads=None, instances=2),
        "b": local_tier(threads=None),
    }
    config = ConfigFile.model_validate({"tiers": tiers})
    assert [default_threads(config, name, 16) for name in tiers] == [3, 1, 3, 3]
    assert [default_threads(config, name, 2) for name in tiers] == [3, 1, 1, 1]


def test_claims_are_apart_whole_and_within_a_package(tmp_path):
    first, second, third = (CoreClaim(cores(8, packages=2), tmp_path) for _ in range(3))
    assert (first.take(3), second.take(3), third.take(3)) == (3, 3, 0)
    assert (first.cpus, second.cpus) == ([0, 1, 2], [4, 5, 6])
    first.release()
    assert (third.take(3), third.cpus) == (3, [0, 1, 2])


@pytest.mark.parametrize(
    ("threads", "taken", "runs", "warning"),
    [
        (None, 3, 5, ""),
        (None, 5, 8, "must share cores with other model workers"),
        (6, 3, 6, "must share cores with other model workers"),
        (9, 0, 9, "9 threads must share 8 cores"),
    ],
)
def test_with_too_few_cores_threads_soon_sleep_and_say_so(
    tmp_path, caplog, threads, taken, runs, warning
):
    CoreClaim(cores(8), tmp_path).take(taken)
    claim = CoreClaim(cores(8), tmp_path)
    config = ConfigFile.model_validate({"tiers": {"local": local_tier(threads=threads)}})
    assert claim_for_tier(claim, config, "local") == runs
    claim.report(runs)
    assert warning in caplog.text
    assert ("WARNING" in caplog.text) == bool(warning)
    assert (os.environ.get("GOMP_SPINCOUNT") == "300") == bool(warning)


def test_the_users_own_wait_policy_is_kept():
    os.environ["OMP_WAIT_POLICY"] = "active"
    choose_waiting(own_cores=0)
    assert "GOMP_SPINCOUNT" not in os.environ


def test_a_container_is_not_pinned_and_its_workers_share_its_quota(tmp_path, caplog):
    files = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "200000 100000"}
    processor = read_processor(machine(tmp_path, files, ipc=4026532301), range(8))
    first, second = CoreClaim(processor, tmp_path), CoreClaim(processor, tmp_path)
    assert (first.take(2), second.take(1)) == (2, 0)
    with caplog.at_level(logging.INFO):
        first.report(2)
    assert "not pinned (a container" in caplog.text


def test_a_wrong_setting_is_refused(tmp_path):
    os.environ[PIN_CORES] = "no"
    with pytest.raises(ConfigError, match="set it to on or off"):
        CoreClaim(cores(2), tmp_path)


@pytest.mark.skipif(
    sys.platform != "linux" or this_processor().usable_cores < 2, reason="needs 2 cores on Linux"
)
def test_processes_are_pinned_apart_and_a_killed_ones_core_is_free(tmp_path):
    started = []

    def cpus_of(process):
        return set(map(int, process.stdout.readline().split()))

    def claim(pin="on", folder=tmp_path):
        process = subprocess.Popen(
            [sys.executable, "-c", CLAIMANT, folder],
            env=clean_environment(**{PIN_CORES: pin}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        started.append(process)
        return cpus_of(process)

    everything = os.sched_getaffinity(0)
    try:
        first, second = claim(), claim()
        assert first and second and not first & second
        started[0].kill()
        started[0].wait()
        assert claim() == first
        print(file=started[1].stdin, flush=True)
        assert cpus_of(started[1]) == everything
        assert claim(pin="off") == claim(folder=tmp_path / "missing") == everything
    finally:
        for process in started:
            process.kill()
            process.communicate()


def test_llama_cpp_is_not_loaded_before_its_threads_are_told_how_to_wait():
    code = (
        "import sys, tierline_workers.model_worker.bench, tierline_workers.model_worker.process\n"
        "sys.exit('llama_cpp' in sys.modules or 'numpy' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
