"""A small `tierline up`: both servers and one worker. Usage: stub_up.py STATE_DIR WORKER_SH"""

import os
import sys
import time
from pathlib import Path

from tierline.base.state_dir import project_lock
from tierline.local.servers import PrivateServers
from tierline.local.signals import stop_on_signals
from tierline.local.supervisor import Supervisor

state_dir = Path(sys.argv[1])
with (
    stop_on_signals(),
    project_lock(state_dir),
    PrivateServers(state_dir) as servers,
    Supervisor(state_dir, print) as supervisor,
):
    supervisor.start("worker", ["sh", "-c", sys.argv[2]], env=os.environ, cwd=state_dir)
    print(servers.database_url, flush=True)
    time.sleep(300)
