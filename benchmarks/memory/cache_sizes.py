"""Holds the predicted KV cache and recurrent state to what llama.cpp allocates, for a folder of models.

llama.cpp's `test-llama-archs -o FOLDER` writes a small model of nearly every architecture.
"""

import argparse
import re
import subprocess
from pathlib import Path

from gpubench_ops.errors import InputError
from gpubench_ops.llama.gguf.metadata import read_metadata
from gpubench_ops.llama.logs.buffers import parse_buffers
from gpubench_ops.llama.memory.layout import memory_layout
from gpubench_ops.llama.memory_sizes import RunShape, kv_mib, recurrent_mib

CONTEXT, SLOTS = 16384, 4
PRINTED_TO_MIB = 0.021  # two buffers, each rounded


def outcome(server: Path, model: Path) -> str:
    try:
        layout = memory_layout(read_metadata(model))
    except InputError as error:
        return f"refused: {error}"
    for unified in (False, True):
        flags = f"-c {CONTEXT} -np {SLOTS} {'-kvu' if unified else '-no-kvu'} -fa on -fit off -v --no-warmup"
        command = [str(server), "-m", str(model), *flags.split(), "--host", "127.0.0.1", "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
            lines = []
            for line in process.stderr or ():
                lines.append(line.decode(errors="replace"))
                if b"sched_reserve" in line:  # the caches are allocated
                    break
            process.kill()
        printed = parse_buffers("".join(lines))
        found = [printed.get(f"host_{kind}_mib", 0) for kind in ("kv", "recurrent")]
        found[1] += sum(map(float, re.findall(r"DSV4 \w+ state buffer size = +([\d.]+)", "".join(lines))))
        if not any(found):
            return "not loaded"
        run = RunShape(CONTEXT, sequences=SLOTS, unified=unified)
        predicted = [kv_mib(layout, run), recurrent_mib(layout, run)]
        if any(abs(one - other) > PRINTED_TO_MIB for one, other in zip(predicted, found, strict=True)):
            return f"WRONG: predicted {predicted}, allocated {found}"
    return "agrees"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", type=Path, help="a CPU build's llama-server")
    parser.add_argument("models", type=Path)
    arguments = parser.parse_args()
    outcomes = {
        path.stem: outcome(arguments.server, path) for path in sorted(arguments.models.glob("*.gguf"))
    }
    print(*(f"{name}: {said}" for name, said in outcomes.items() if said != "agrees"), sep="\n")
    print(f"{list(outcomes.values()).count('agrees')} of {len(outcomes)} agree")


if __name__ == "__main__":
    main()
