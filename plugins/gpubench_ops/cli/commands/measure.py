"""`gpubench measure`: any command under the locks, the timeout and the telemetry."""

import argparse
import math
import os
import sys
from collections.abc import Callable
from typing import TextIO

from gpubench_ops.cli.command import FINE, FOUND_A_PROBLEM, Context, Subcommand
from gpubench_ops.errors import InputError, JobFailed
from gpubench_ops.records import Place, Run, Status

_READINGS = (
    ("peak VRAM", "peak_vram_mib", "{:.0f} MiB"),
    ("peak RAM", "peak_ram_mib", "{:.0f} MiB"),
    ("mean power", "mean_power_w", "{:.0f} W"),
    ("energy", "energy_j", "{:.0f} J"),
    ("hottest", "max_temperature_c", "{:.0f} C"),
    ("median clock", "median_clock_mhz", "{:.0f} MHz"),
)


def seconds(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a number of seconds above 0")
    return value


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpubench measure [--timeout S] [--gpu ADDRESS] [--json] -- CMD..."
    parser.add_argument("--timeout", type=seconds, metavar="S", help="end the command after so many seconds")
    parser.add_argument("--gpu", metavar="ADDRESS", help="PCI address or UUID, where there are several")
    parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="CMD", help="the command and its arguments"
    )


def _copy_to(stream: TextIO) -> Callable[[bytes], None]:
    def copy(chunk: bytes) -> None:
        stream.buffer.write(chunk)
        stream.buffer.flush()

    return copy


def _supervised(words: list[str], arguments: argparse.Namespace) -> Run:
    from gpubench_ops.host import supervisor
    from gpubench_ops.host.gpus import select_gpu

    try:
        gpu = select_gpu(arguments.gpu)
    except JobFailed as failure:
        raise InputError(f"--gpu: {failure.reason}") from failure
    selecting = gpu.selecting_variables() if gpu and not arguments.gpu else {}
    command = supervisor.Command(
        words,
        words[0],
        arguments.timeout,
        variables={name: os.environ[name] for name in selecting if name in os.environ},
        judge=_classify,
        on_output=_copy_to(sys.stderr),
        on_stdout=_copy_to(sys.stderr if arguments.json else sys.stdout),
    )
    # Without a GPU to key the lock on, only having the whole host keeps other jobs away.
    with supervisor.supervise(Place(), gpu, whole_host=gpu is None) as supervised:
        run = supervised.run(command).run
    if run.status is Status.CPU_FALLBACK and run.telemetry.peak_vram_mib:  # another backend found the GPU
        return run.replace(status=Status.OK, detail=None)
    return run


def _classify(text: str, exit_code: int | None) -> tuple[Status, str | None]:
    """Classifies the command. One that succeeded after finding no GPU fell back to the CPU."""
    from gpubench_ops.llama.logs.failures import classify_any_program, no_gpu_line

    status, detail = classify_any_program(text, exit_code)
    if status is Status.OK and (line := no_gpu_line(text)):
        return Status.CPU_FALLBACK, line
    return status, detail


def _summary(run: Run) -> str:
    seen = run.telemetry
    rows = {
        "status": f"{run.status}: {run.detail}" if run.detail else run.status,
        "wall time": f"{run.wall_s:.3f} s",
    }
    for name, field, form in _READINGS:
        if (value := getattr(seen, field)) is not None:
            rows[name] = form.format(value)
        elif field in seen.unknown:
            rows[name] = f"unknown: {seen.unknown[field]}"
    rows["power is of"] = "the whole chip, with its CPU" if seen.power_includes_cpu else ""
    rows["VRAM source"] = seen.vram_source or ""
    rows["throttled"] = ", ".join(seen.throttled)
    rows["also on the GPU"] = "; ".join(seen.other_processes)
    return "\n".join(f"{name:<16}{text}" for name, text in rows.items() if text)


def _run(arguments: argparse.Namespace, context: Context) -> int:
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        raise InputError("name the command to measure, as in: gpubench measure -- llama-bench -m model.gguf")
    run = _supervised(words, arguments)
    document = run.model_dump(mode="json", include={"command", "status", "detail", "exit_code", "wall_s"})
    if arguments.json:
        context.show(document | run.telemetry.model_dump(mode="json"), "")
    else:  # stdout is the command's own, so that it can be piped
        sys.stderr.write(_summary(run) + "\n")
    return FOUND_A_PROBLEM if run.status.is_failure else FINE


COMMAND = Subcommand(
    "measure", "run any command, and report its time, memory and status", _add_arguments, _run
)
