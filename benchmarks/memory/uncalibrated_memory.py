"""Holds `vram predict --server`, without a sweep, to llama-server's real peaks. It must never be too low.

python -m benchmarks.memory.uncalibrated_memory write FOLDER path/to/a/cpu/build/libllama.so
python -m benchmarks.memory.server_peaks path/to/llama-server FOLDER/cases.json > peaks.jsonl
python -m benchmarks.memory.uncalibrated_memory judge FOLDER peaks.jsonl
"""

import argparse
import json
import os
import random
import statistics
from pathlib import Path
from typing import Any

from benchmarks.memory.shaped_models import GUIDING, HELD_OUT, dense, write_model, write_projector
from gpubench_ops.llama.gguf.metadata import read_metadata
from gpubench_ops.llama.memory.flags import asked_run
from gpubench_ops.llama.memory.layout import memory_layout
from gpubench_ops.llama.memory_fit import Fit, will_it_fit
from gpubench_ops.llama.settings import parse_setting

Case = dict[str, Any]

_MOST_MIB = 11000  # so that several servers share one GPU
_CHOSEN = (
    "llama c=131072 ts=1/1/1",
    "gpt-oss c=131072 ub=2048 ts=1/1/1",
    "qwen35 c=262144 ctk=q8_0 ctv=q8_0",
    "qwen35moe c=32768 ncmoe=6",
    "qwen35 c=65536 spec-type=draft-mtp",
    "qwen35moe c=65536 ts=2/1 spec-type=draft-mtp",
    "glm4moe c=32768 spec-type=draft-mtp spec-draft-n-max=5",
    "llama c=32768 md=draft.gguf spec-type=draft-simple",
    "llama c=16384 md=draft.gguf spec-type=draft-simple ctkd=q8_0 ctvd=q8_0 ts=1/1",
    "qwen35 c=8192 mmproj=qwen3vl_merger.gguf",
    "gemma3 c=8192 mmproj=gemma3-projector.gguf",
)
_VARIANTS = (
    "",
    "ctk=q8_0 ctv=q8_0",
    "ctk=q4_0 ctv=q4_0",
    "ts=1/1",
    "ts=3/1/2",
    "ngl=3",
    "nkvo=true",
    "fa=off",
    "np=2",
)


def _case(text: str) -> Case:
    model, *flags = text.split()
    return {"model": model, "flags": dict(flag.split("=") for flag in flags)}


def predicted(case: Case, build: int | None = None) -> Fit:
    settings = dict(parse_setting(*flag) for flag in case["flags"].items())
    layout = memory_layout(read_metadata(f"{case['model']}.gguf"))
    return will_it_fit(layout, asked_run(1, 512, "f16", None, True, settings), build=build)


def write(library: Path, seed: int) -> None:
    models, draw = GUIDING | HELD_OUT, random.Random(seed)
    for name, keys in models.items():
        write_model(library, Path(f"{name}.gguf"), name, keys)
    write_model(library, Path("draft.gguf"), "llama", dense(128256, 2048, 8192, 32, 8, 64))
    write_projector(Path("gemma3-projector.gguf"), "gemma3", 3840)
    write_projector(Path("qwen3vl_merger.gguf"), "qwen3vl_merger", 2560)
    cases = list(map(_case, _CHOSEN))
    for name in [*HELD_OUT, *GUIDING] * 4:
        variant = draw.choice(_VARIANTS + ("ncmoe=3",) * 3 * ("expert_count" in models[name]))
        context, ubatch = draw.choice((4096, 16384, 49152, 131072)), draw.choice((128, 512, 512, 1024, 2048))
        case = _case(f"{name} c={context} ub={ubatch} {variant}")
        cases += [case] * (predicted(case).total_mib < _MOST_MIB)
    Path("cases.json").write_text(json.dumps(cases))


def judge(peaks: Path, build: int | None) -> bool:
    margins = []
    for case in map(json.loads, peaks.read_text().splitlines()):
        name = " ".join([case["model"], *(f"{flag}={value}" for flag, value in case["flags"].items())])
        if case["failure"] or not case["peak_mib"]:
            print(f"{name}: not measured: {case['failure'][:60]!r}")
            continue
        total = predicted(case, build).total_mib
        margins.append(total - case["peak_mib"])
        print(
            f"{name}: peak {case['peak_mib']:,.0f} MiB, predicted {margins[-1]:+,.0f}{' LOW' * (margins[-1] < 0)}"
        )
    low = sum(margin < 0 for margin in margins)
    print(
        f"{low} of {len(margins)} too low; margins from {min(margins):+,.0f} to {max(margins):+,.0f} MiB,",
        end=" ",
    )
    print(f"median {statistics.median(margins):+,.0f}")
    return not low


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=("write", "judge"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("file", type=lambda name: Path(name).absolute())
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--build", type=int, help="of the llama-server that was measured")
    given = parser.parse_args()
    given.folder.mkdir(exist_ok=True)
    os.chdir(given.folder)
    if given.step == "write":
        write(given.file, given.seed)
    elif not judge(given.file, given.build):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
