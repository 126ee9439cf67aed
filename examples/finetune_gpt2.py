"""Fine-tunes distilgpt2 on a text file through a hook. It needs `pip install transformers`.

torchrun --nproc-per-node 2 examples/finetune_gpt2.py book.txt --optimizer adamw --clip 1
"""

import argparse
import logging
import os
import sys
from pathlib import Path

import gradhook
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

HELD_OUT_BLOCKS = 16


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 text file")
    add("--hook", default="quantize", help="a built-in hook, or a .wasm or .toml file")
    add("-o", dest="options", action="append", default=[], metavar="KEY=VALUE")
    add("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    add("--optimizer", choices=["sgd", "dgcsgd", "adamw"], default="sgd", help="dgc needs dgcsgd")
    add("--lr", type=float, help="5e-4 for SGD, 5e-5 for AdamW")
    add("--clip", type=float, metavar="NORM", help="clip the gradient to this norm")
    add("--lora", type=int, metavar="RANK", help="train only adapters; needs `pip install peft`")
    add("--local-steps", type=int, metavar="STEPS", help="average the weights this often")
    add("--steps", type=int, default=100)
    add("--batch", type=int, default=2, help="blocks for each rank and step")
    add("--block", type=int, default=64, help="tokens in a block")
    add("--eval-every", type=int, default=10)
    add("--record", type=Path, help="write the last steps' gradients to this trace")
    add("--record-steps", type=int, default=3)
    add("--output", type=Path, help="save the model to this folder")
    arguments = parser.parse_args()
    if arguments.record and arguments.local_steps is not None:
        parser.error("--record writes gradients, which --local-steps doesn't exchange")
    return arguments


def read_blocks(arguments: argparse.Namespace) -> torch.Tensor:
    try:
        text = arguments.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"{arguments.text} can't be read as UTF-8 text: {error}")
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False)["input_ids"]
    count, needed = len(tokens) // arguments.block, 2 * HELD_OUT_BLOCKS
    if count < needed:
        sys.exit(f"{arguments.text} has {len(tokens)} tokens; give {needed * arguments.block}")
    blocks = torch.tensor(tokens[: count * arguments.block]).view(count, arguments.block)
    return blocks[torch.randperm(count, generator=torch.Generator().manual_seed(0))]


def load_network(arguments: argparse.Namespace) -> torch.nn.Module:
    network = AutoModelForCausalLM.from_pretrained(arguments.model)
    if arguments.lora is None:
        return network
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=arguments.lora, target_modules="all-linear")
    return peft.get_peft_model(network, config)


def make_optimizer(model: torch.nn.Module, name: str, lr: float | None) -> torch.optim.Optimizer:
    if name == "adamw":
        return torch.optim.AdamW(model.parameters(), lr or 5e-5, fused=True)
    kind = gradhook.DGCSGD if name == "dgcsgd" else torch.optim.SGD
    return kind(model.parameters(), lr or 5e-4, momentum=0.9)


@torch.no_grad()
def held_out_loss(network: torch.nn.Module, blocks: torch.Tensor) -> float:
    network.eval()
    own = blocks[dist.get_rank() :: dist.get_world_size()]
    total = torch.zeros((), device=blocks.device)
    if len(own) > 0:
        total += network(own, labels=own).loss * len(own)
    network.train()
    dist.all_reduce(total)
    return total.item() / len(blocks)


def main() -> None:
    arguments, device = parse_arguments(), torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = dist.get_rank()
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("gradhook").setLevel(logging.INFO if rank == 0 else logging.ERROR)

    blocks = read_blocks(arguments).to(device)
    held_out, training = blocks[:HELD_OUT_BLOCKS], blocks[HELD_OUT_BLOCKS:]
    network = load_network(arguments).to(device).train()
    optimizer = make_optimizer(network, arguments.optimizer, arguments.lr)

    options = dict(option.partition("=")[::2] for option in arguments.options)
    if (every := arguments.local_steps) is None:
        model = torch.nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
        sync, hook = None, gradhook.register(model, arguments.hook, options, optimizer=optimizer)
    else:
        sync = gradhook.LocalSGD(network, optimizer, arguments.hook, options, every=every)
        model, hook = network, sync.reducer

    def report(step: int) -> None:
        loss, stats = held_out_loss(network, held_out), hook.stats()
        sent, moved = stats["sent_bytes"] / 1e6, stats["link_bytes"] / 1e6
        if rank == 0:
            traffic = f"{sent:.1f} MB sent, {moved:.1f} MB on the links"
            print(f"step {step}: held-out loss {loss:.4f}, {traffic}", flush=True)

    torch.manual_seed(rank)
    report(0)
    for step in range(arguments.steps):
        if arguments.record and step == max(arguments.steps - arguments.record_steps, 0):
            hook.record(arguments.record, arguments.steps - step)
        first = (step * dist.get_world_size() + rank) * arguments.batch
        hook.set_epoch(step * dist.get_world_size() * arguments.batch // len(training))
        batch = training[torch.arange(first, first + arguments.batch) % len(training)]
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        if arguments.clip is not None:
            torch.nn.utils.clip_grad_norm_(network.parameters(), arguments.clip)
        optimizer.step()
        if sync is not None:
            sync.step()
            if step + 1 == arguments.steps:
                sync.synchronize()
        if (step + 1) % arguments.eval_every == 0 or step + 1 == arguments.steps:
            report(step + 1)

    if arguments.output and rank == 0:
        network.save_pretrained(arguments.output)
        AutoTokenizer.from_pretrained(arguments.model).save_pretrained(arguments.output)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
