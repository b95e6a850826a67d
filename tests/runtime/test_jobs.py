import json
import os
import subprocess
import sys

import pytest

from nbkit.runtime.jobs import Ranks

JOB = """
import json, sys, torch.distributed as dist
from nbkit.runtime.jobs import Ranks
dist.init_process_group("gloo", init_method=sys.argv[2], rank=int(sys.argv[1]), world_size=2)
ranks = Ranks(True)
results = ranks.share_out(lambda job: [job, ranks.rank], "abc")
try:
    ranks.share_out(int, ["1", "two", "3", "4"])
except ValueError as error:
    print(json.dumps([results, str(error)]))
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_each_job_is_done_once_and_every_rank_gets_all_results_and_errors(tmp_path):
    options = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}}
    store = (tmp_path / "store").as_uri()
    ranks = [subprocess.Popen([sys.executable, "-c", JOB, rank, store], **options) for rank in "01"]
    for rank in ranks:
        results, error = json.loads(rank.communicate(timeout=300)[0].splitlines()[-1])
        assert results == [["a", 0], ["b", 1], ["c", 0]] and "'two'" in error


def test_ranks_need_a_process_group():
    assert Ranks(False).share_out(str, [1, 2]) == ["1", "2"]
    with pytest.raises(ValueError, match="init_process_group"):
        Ranks(True)
