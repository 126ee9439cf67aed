"""Refuses arguments before any run. Found later, their faults would cost the runs."""

import importlib.util
from argparse import ArgumentParser, Namespace

import torch


def files(parser: ArgumentParser, arguments: Namespace) -> None:
    for path in filter(None, [arguments.results, arguments.plot]):
        if path.is_dir() or not path.parent.is_dir():
            parser.error(f"{path} must be a file in a folder that exists")
    if arguments.plot and arguments.plot.suffix not in (".svg", ".png"):
        parser.error(f"--plot takes a .svg or .png file, and got {arguments.plot}")
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib; install it with pip")


def optimizers(parser: ArgumentParser, names: list[str]) -> None:
    if "muon" in names and not hasattr(torch.optim, "Muon"):
        parser.error("Muon needs PyTorch 2.9 or later")
