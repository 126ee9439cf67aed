"""Four ranks under torchrun."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent / "scripts"


def test_the_links_own_counters_agree_with_the_statistics(repository, environment):
    isolated = ["unshare", "--net", "--map-root-user"]
    if not shutil.which("ip") or subprocess.call([*isolated, "ip", "link", "add", "type", "veth"]):
        pytest.skip("this needs `ip` from iproute2, and the right to make network namespaces")
    nodes = [*isolated, "timeout", "240", "bash", SCRIPTS / "two_nodes.sh", sys.executable]
    command = [*nodes, "--nproc-per-node=2", "--module", "tests.python.scripts.link_counters"]
    output = subprocess.check_output(command, env=environment, cwd=repository, text=True)
    ratios = re.findall(r"ratio (\S+)", output)
    # The rest is the headers of packets, and the agreements.
    assert [1 <= float(ratio) < 1.03 for ratio in ratios] == [True, True], output


def test_the_hsdp_example_learns(repository, environment):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=4"]
    command = [*torchrun, repository / "examples/llama_hsdp.py", "--shards=2", "--steps=20"]
    output = subprocess.check_output(
        command, env=environment | {"CUDA_VISIBLE_DEVICES": ""}, text=True, timeout=240
    )
    first, last = map(float, re.findall(r"loss ([\d.]+)", output))
    assert last < first - 2 and float(re.search(r"([\d.]+) times fewer", output)[1]) > 2
