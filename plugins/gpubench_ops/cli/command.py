"""What a subcommand is, and what it is given."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from gpubench_ops.errors import InputError

if TYPE_CHECKING:
    from gpubench_ops.config import Config
    from gpubench_ops.config.alert_settings import AlertSettings
    from gpubench_ops.warehouse import Warehouse

FINE, FOUND_A_PROBLEM, BAD_INPUT, CANNOT_TELL = 0, 1, 2, 3


def refuse_unused(arguments: argparse.Namespace, names: Iterable[str], why: str) -> None:
    """Raises InputError if one of these options was given. `why` goes on from the option's name."""
    for name in names:
        if (value := getattr(arguments, name)) is not None and value is not False and value != []:
            raise InputError(f"--{'suite' if name == 'suites' else name.replace('_', '-')} {why}")


class Context:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments

    @cached_property
    def config(self) -> "Config":
        from gpubench_ops.config import load_config

        return load_config(self.arguments.config)

    @cached_property
    def optional_config(self) -> "Config | None":
        from gpubench_ops.config import find_config

        return self.config if find_config(self.arguments.config) else None

    @cached_property
    def alert_settings(self) -> "AlertSettings":
        from gpubench_ops.config.alert_settings import AlertSettings

        return self.optional_config.alerts if self.optional_config else AlertSettings()

    @cached_property
    def host(self) -> str:
        from gpubench_ops.config import local_host

        return local_host(self.config, getattr(self.arguments, "host", None))

    @cached_property
    def warehouse(self) -> "Warehouse":
        from gpubench_ops.warehouse import open_warehouse

        return open_warehouse(self.optional_config)

    def show(self, document: object, text: str) -> None:
        """Prints the one or the other. Progress goes through `logging`, to stderr."""
        sys.stdout.write(
            json.dumps(document, indent=2, default=str) + "\n" if self.arguments.json else text + "\n"
        )


@dataclass(frozen=True)
class Subcommand:
    name: str  # "vram fit" makes `fit` a subcommand of `vram`
    summary: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace, Context], int]
