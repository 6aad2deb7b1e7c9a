"""Runs every benchmark of speed, one after another. It takes about 25 minutes on two cores.

    python -m benchmarks.speed DATA_FOLDER

DATA_FOLDER holds `banking77/` and `arrivals/`. The first run installs DBOS, LiteLLM and
llama-server in the cache folder. Leave the machine otherwise idle.
"""

import argparse
import subprocess
import sys
from pathlib import Path


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data_folder", type=Path)
    data = parser.parse_args().data_folder
    for name in ("banking77", "arrivals"):
        if not (data / name).is_dir():
            parser.error(f"{data} has no folder '{name}'")
    commands = [
        ["engine"],
        ["scale"],
        ["database_cost"],
        ["startup"],
        ["cpu_tier", data / "banking77"],
        ["pools"],
        ["arrivals", data / "arrivals"],
    ]
    failures = 0
    for name, *arguments in commands:
        print(f"\n$ python -m benchmarks.{name}", *arguments, flush=True)
        # A process each, since some pin themselves or change their environment.
        failures += bool(subprocess.call([sys.executable, "-m", f"benchmarks.{name}", *arguments]))
    return failures


if __name__ == "__main__":
    sys.exit(main())
