"""Refuses arguments before any run. Found later, their faults would cost the runs."""

from argparse import ArgumentParser, Namespace

import gradhook
from gradhook._quality import _checks, _optimizers


def files(parser: ArgumentParser, arguments: Namespace) -> None:
    try:
        if arguments.results:
            _checks.writable(arguments.results)
        if arguments.plot:
            _checks.plot_path(arguments.plot)
            _checks.installed("matplotlib", "--plot", "install it with pip")
    except gradhook.UsageError as error:
        parser.error(str(error))


def optimizers(parser: ArgumentParser, names: list[str]) -> None:
    try:
        for name in names:
            _optimizers.check_available(name)
    except gradhook.UsageError as error:
        parser.error(str(error))
