import subprocess
import sys

STUCK = """
import re, time
from tierline_workers.celery import watchdog

watchdog._LEAST_PATIENCE_S = 0
with watchdog.exit_unless_done(0.5):
    pass
time.sleep(0.6)
print("It was done in time.", flush=True)

def runaway():
    watchdog.exit_unless_called_again(0.1)
    re.match("(a+)+$", "a" * 99 + "b")

runaway()
"""


def test_a_process_that_holds_the_gil_exits_and_says_where():
    ended = subprocess.run(
        [sys.executable, "-c", STUCK], capture_output=True, text=True, timeout=60
    )
    assert (ended.returncode, ended.stdout) == (1, "It was done in time.\n")
    assert "in runaway" in ended.stderr
