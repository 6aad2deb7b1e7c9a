"""Times `tierline --help`, beside a Python that does nothing.

python -m benchmarks.startup
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

TRIES = 15
HELP = [Path(sys.executable).with_name("tierline"), "--help"]
BARE = [sys.executable, "-c", ""]


def run_s(command):
    started_s = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started_s


def main(argv=None):
    argparse.ArgumentParser(description=__doc__.partition("\n")[0]).parse_args(argv)
    # The first run after an install also compiles the modules.
    run_s(HELP)
    helps_s, bares_s = zip(*[(run_s(HELP), run_s(BARE)) for _ in range(TRIES)], strict=True)
    help_s, bare_s = median(helps_s), median(bares_s)
    print(
        f"tierline --help: {help_s:.3f} s (median of {TRIES}, worst {max(helps_s):.3f} s), "
        f"{help_s / bare_s:.1f} times a bare Python's {bare_s:.3f} s"
    )


if __name__ == "__main__":
    main()
