"""gpubench prune"""

import argparse

from gpubench_ops.cli.command import FINE, Context, Subcommand


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="only count what would go")


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.config.schema import RetentionConfig
    from gpubench_ops.night.retention import prune

    settings = context.optional_config.retention if context.optional_config else RetentionConfig()
    pruned = prune(settings, context.warehouse, dry_run=arguments.dry_run)
    lines = [
        "Would remove:" if arguments.dry_run else "Removed:",
        f"  results' logs in the warehouse    {pruned.logs:,}",
        f"  results' traces in the warehouse  {pruned.traces:,}",
        f"  result folders                    {pruned.result_folders:,}",
        f"  builds and their sources          {pruned.builds:,}",
        f"  reports, Airflow logs, scratch    {pruned.other_files:,}",
    ]
    context.show({"dry_run": arguments.dry_run, **pruned.model_dump()}, "\n".join(lines))
    return FINE


COMMAND = Subcommand(
    "prune", "remove old logs, traces and builds that no open alert needs", _add_arguments, _run
)
