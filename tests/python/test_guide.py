"""docs/writing-hooks.md from `gradhook new` to training, with the package's own command."""

import os
import re
import subprocess
import sys


def test_the_guides_hook_trains_under_ddp(repository, environment, tmp_path):
    guide = (repository / "docs/writing-hooks.md").read_text()
    rust, python = (
        re.search(rf"```{kind}\n(.*?)```", guide, re.S)[1] for kind in ("rust", "python")
    )
    # The command line's tests have built the SDK's dependencies there.
    target = repository / os.environ.get("CARGO_TARGET_DIR", "target") / "tmp/scaffolds"
    environment["CARGO_TARGET_DIR"] = str(target)
    crate = tmp_path / "randomk"

    def run(*command, cwd=crate):
        done = subprocess.run(
            command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(sys.executable, "-m", "gradhook", "new", "randomk", cwd=tmp_path)
    (crate / "src/lib.rs").write_text(rust)
    (crate / "train.py").write_text(python)
    run("cargo", "build", "--release", "--target", "wasm32-unknown-unknown")
    built = target / "wasm32-unknown-unknown/release/randomk.wasm"
    (crate / "randomk.wasm").write_bytes(built.read_bytes())

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    output = run(*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2", "train.py")
    loss, saving = map(float, re.search(r"loss (\S+), (\S+) times fewer", output).groups())
    assert loss < 0.01
    # 52 of the 512 weights, and the 8 biases.
    assert saving == round(520 / 60, 1)
