import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch


def test_two_nodes_in_separate_network_namespaces_train_to_identical_weights(
    repository, environment
):
    if not shutil.which("ip") or not shutil.which("unshare"):
        pytest.skip("this needs `ip` from iproute2, and `unshare`")
    isolated = ["unshare", "--net", "--map-root-user"]
    probe = subprocess.run([*isolated, "ip", "link", "add", "type", "veth"], capture_output=True)
    if probe.returncode != 0:
        pytest.skip(f"network namespaces aren't allowed here: {probe.stderr.decode().strip()}")

    script, example = Path(__file__).parent / "scripts/two_nodes.sh", "examples/small.py"
    command = [*isolated, "timeout", "240", "bash", script, sys.executable, repository / example]
    output = subprocess.check_output(command, env=environment, text=True)
    ranks = re.findall(r"accuracy ([\d.]+)%, ([\d.]+) times fewer bytes, weights (\w+)", output)
    assert len(ranks) == 2 and ranks[0] == ranks[1], output
    assert float(ranks[0][0]) > 80 and float(ranks[0][1]) > 10


def test_the_fine_tuning_example_lowers_a_tiny_models_loss(repository, environment, tmp_path):
    import tokenizers
    import transformers

    text, folder = repository / "LICENSE", tmp_path / "model"
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train([str(text)], vocab_size=300, show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer).save_pretrained(
        folder
    )
    config = transformers.GPT2Config(vocab_size=300, n_embd=32, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    flags = ["--hook=dgc", "-o", "compress_ratio=0.05", "--optimizer=dgcsgd", "--lr=0.05"]
    paths = [text, f"--model={folder}", f"--record={tmp_path}/trace.safetensors"]
    command = [*torchrun, repository / "examples/finetune_gpt2.py", *paths, *flags, "--steps=40"]
    output = subprocess.check_output(command, env=environment, text=True, timeout=240)
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert losses[-1] < losses[0] - 0.3 and (tmp_path / "trace.safetensors").exists()


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="Muon came with PyTorch 2.9")
def test_two_sites_end_with_one_model_that_has_learnt(repository, environment):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, repository / "examples/two_sites.py", "--steps=20"]
    ran = subprocess.run(command, env=environment, text=True, timeout=240, capture_output=True)
    assert ran.returncode == 0, ran.stderr
    first, second = re.findall(r"held-out loss ([\d.]+)", ran.stdout)
    assert first == second and float(first) < 3 and "rounds now run as with every=" in ran.stderr


def test_the_pages_commands_kill_a_replica_and_all_three_end_alike(
    repository, environment, tmp_path
):
    isolated = ["unshare", "--net", "--uts", "--pid", "--kill-child", "--map-root-user"]
    prelude = "ip link set lo up && hostname localhost"
    probe = subprocess.run(
        f"{' '.join(isolated)} sh -c '{prelude}'", shell=True, capture_output=True
    )
    if probe.returncode != 0:
        pytest.skip(f"torchft needs a network namespace here: {probe.stderr.decode().strip()}")
    (commands,) = re.findall(
        r"```sh\n(.*?)```", (repository / "docs/fault-tolerance.md").read_text(), re.S
    )
    (tmp_path / "examples").symlink_to(repository / "examples")
    path = {"PATH": f"{Path(sys.executable).parent}:{environment['PATH']}"}
    command = [*isolated, "bash", "-c", f"{prelude}\n{commands}"]
    output = subprocess.check_output(
        command, cwd=tmp_path, env=environment | path, text=True, timeout=400
    )
    ends = re.findall(r"step 400: loss ([\d.]+), weights (\w+)", output)
    assert len(ends) == 3 and len(set(ends)) == 1 and float(ends[0][0]) < 2.5, output
    assert int(re.findall(r"replica2.log:starting at step (\d+)", output)[0]) > 0, output
    assert len(re.findall("replica0.log:starting", output)) == 1
