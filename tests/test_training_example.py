import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

SCRIPT = Path(__file__).parents[1] / "examples/train.py"


def logged(folder, ranks):
    logs = [(folder / f"rank{rank}-of-{ranks}.jsonl").read_text().split("\n")[:-1] for rank in range(ranks)]
    steps = [[json.loads(line) for line in lines] for lines in zip(*logs, strict=False)]
    rows = {step[0]["step"]: [row for entry in step for row in entry["rows"]] for step in steps}
    return rows, {step[0]["step"]: sum(entry["loss"] for entry in step) / ranks for step in steps}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_ranks_are_killed_and_one_resumes_the_same_global_batches(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = [sys.executable, *torchrun, SCRIPT, tmp_path / "broken", "--steps=1000000", "--save-every=7"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as job:
        try:
            assert job.stdout.readline().startswith("step 7: loss")
        finally:
            for process in [psutil.Process(job.pid), *psutil.Process(job.pid).children()]:
                process.kill()
    before, _ = logged(tmp_path / "broken", 2)
    steps = len(before) + 10
    for name in ("broken", "unbroken"):
        subprocess.run(
            [sys.executable, SCRIPT, tmp_path / name, f"--steps={steps}"], env=environment, check=True
        )
    after, resumed_losses = logged(tmp_path / "broken", 1)
    unbroken, losses = logged(tmp_path / "unbroken", 1)

    assert min(after) >= 7 and min(after) % 7 == 0
    assert before.items() <= unbroken.items() and before | after == unbroken
    assert (
        resumed_losses[steps - 1] == pytest.approx(losses[steps - 1], rel=1e-2)
        and losses[steps - 1] < losses[0]
    )
