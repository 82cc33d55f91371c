import os
import socket
import subprocess
import sys

import pytest

from tests.helpers import ROOT

RANK_SCRIPT = """
import os, time
from datetime import timedelta
import torch
from cucssod.engine.distributed import join_processes
from cucssod.errors import RunError

processes = join_processes(torch.device("cpu"))
torch.distributed.set_timeout(timedelta(seconds=0.2))  # stands for the default of 30 minutes
print(processes.run_on_main_process(lambda: time.sleep(1) or "drawn"))
time.sleep(1 - processes.rank)
print(processes.gather(processes.rank))
try:
    processes.run_on_main_process(lambda: os._exit(9))
except RunError as error:
    print(error)
"""


@pytest.mark.slow
def test_ranks_wait_past_timeout_for_slow_rank_0_but_fail_if_it_exits():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    command = [sys.executable, "-c", RANK_SCRIPT]
    main_rank, other_rank = (
        subprocess.Popen(command, cwd=ROOT, env=environment | {"RANK": rank}, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    )
    with main_rank, other_rank:
        try:
            output = other_rank.communicate(timeout=120)[0]
            assert main_rank.wait(timeout=120) == 9
        finally:
            main_rank.kill()
            other_rank.kill()
    *_, result, ranks, error = output.splitlines()
    assert (result, ranks) == ("drawn", "[0, 1]") and "another rank exited" in error
