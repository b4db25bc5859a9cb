"""gpubench vram fit"""

import argparse
from pathlib import Path

from gpubench_ops.cli.command import FINE, FOUND_A_PROBLEM, Context, Subcommand
from gpubench_ops.cli.number_option import positive_number


def _mib(text: str) -> float:
    return positive_number(text, "a number of MiB above zero, such as 14400")


def _declared(text: str) -> tuple[int, float]:
    batch, equals, mib = text.partition("=")
    if not (equals and batch.isdecimal() and 0 < int(batch) <= 10**9):
        raise argparse.ArgumentTypeError(f"{text!r} is not a batch size and its MiB, such as 144=13200")
    return int(batch), _mib(mib)


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE.csv", help="batch_size, peak_vram_mib and maybe status"
    )
    parser.add_argument(
        "--budget-mib", type=_mib, action="append", metavar="N", help="default: 14400; may be repeated"
    )
    parser.add_argument(
        "--declared", type=_declared, action="append", metavar="BATCH=MIB", help="a figure to compare with"
    )
    parser.add_argument("--previous", type=Path, metavar="FILE.csv", help="an earlier sweep to compare with")
    parser.add_argument("--out", type=Path, metavar="DIR", help="write the report and its plot here")


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.errors import InputError
    from gpubench_ops.home import write_atomically
    from gpubench_ops.reports.markdown import text
    from gpubench_ops.suites.vram_sweep.assessment import Assessment, assess
    from gpubench_ops.suites.vram_sweep.formula import Formula
    from gpubench_ops.suites.vram_sweep.formula_report import sweep_report
    from gpubench_ops.suites.vram_sweep.suite import DEFAULT_BUDGET_MIB
    from gpubench_ops.suites.vram_sweep.sweep_csv import read_sweep

    def fitted(path: Path, previous: Formula | None) -> tuple[Assessment, Formula]:
        budgets = arguments.budget_mib or [DEFAULT_BUDGET_MIB]
        assessment = assess(read_sweep(path), budgets, dict(arguments.declared or ())).compared_with(previous)
        if assessment.formula is None:
            raise InputError.at(path, None, f"no formula: {assessment.refusal}")
        return assessment, assessment.formula

    assessment, formula = fitted(arguments.file, arguments.previous and fitted(arguments.previous, None)[1])
    report = sweep_report(assessment)
    if out := arguments.out:
        out.mkdir(parents=True, exist_ok=True)
        with_plot = sweep_report(assessment, plot=out / "vram-fit.svg")
        write_atomically(out / "vram-fit.md", f"# {text(arguments.file.name)}\n\n{with_plot}\n")
        report += f"\n\nReport: {out / 'vram-fit.md'}"
    details = assessment.model_dump(mode="json", include={"recommendations", "declared", "drift", "readings"})
    document = {
        "formula": formula.text,
        **details["recommendations"][0],
        "fit": formula.model_dump(mode="json", exclude={"covariance"}),
        **details,
    }
    context.show(document, report)
    return FINE if all(advice.max_batch for advice in assessment.recommendations) else FOUND_A_PROBLEM


COMMAND = Subcommand("vram fit", "fit memory against batch size, from a CSV file", _add_arguments, _run)
