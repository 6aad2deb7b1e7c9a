"""The workers' own record of what they did, kept apart from Tierline's and safe from kill -9."""

import json
import os
import time
from pathlib import Path

_FILE = os.open(Path(__file__).with_name("notes.jsonl"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def note(what, **fields):
    line = json.dumps({"what": what, "pid": os.getpid(), "at_s": time.time()} | fields)
    os.write(_FILE, f"{line}\n".encode())
