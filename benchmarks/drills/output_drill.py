"""Does a night name the commit that spoilt real llama.cpp's output, or its server's prompt cache?

The source gets a git history of its own. Eight commits land in one day, and one of them plants a fault that costs
no speed: another feed-forward gate everywhere, the same in one-token decode alone, or a server that reuses nothing.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

from benchmarks.common.drill_lab import Lab, culprits
from benchmarks.common.targets import say, target
from benchmarks.drills.commit_drill import harmless, llama_lab
from gpubench_ops.host.machine import cpu_name

_GATE = "    return ggml_glu_impl(ctx, a, b, GGML_GLU_OP_SWIGLU, false);\n"
_REUSE = "if (slot.task->params.cache_prompt && !is_stateless_task) {"
_FAULTS = {
    "everywhere": ("ggml/src/ggml.c", _GATE, _GATE.replace("SWIGLU", "REGLU")),
    "in decode": (
        "ggml/src/ggml.c",
        _GATE,
        _GATE.replace("GGML_", "a->ne[1] == 1 ? GGML_GLU_OP_REGLU : GGML_"),
    ),
    "lost cache": ("tools/server/server-context.cpp", _REUSE, "if (false) {"),
}
_SERVER = {
    "prompt": 32,
    "generation": 8,
    "concurrency": [1],
    "requests": 2,
    "first_turns": [192],
    "repeats": 2,
}


def drill(lab: Lab, fault: str) -> bool:
    name, right, wrong = _FAULTS[fault]
    text, before, told = (lab.repository / name).read_text(), random.randrange(8), len(lab.messages)
    if text.count(right) != 1:
        sys.exit(f"{name} is not as this drill knows it: use the archive that `make demo` downloads")
    harmless(lab, before)
    (lab.repository / name).write_text(text.replace(right, wrong))
    culprit = lab.commit("Tidy up")
    harmless(lab, 7 - before)
    named = culprits(lab.night())
    met = target(f"{fault}: named on that night; messages: {len(lab.messages) - told}", named == [culprit])
    lab.git("revert", "--no-edit", culprit)
    return target("after the revert nothing is open", not culprits(lab.night())) and met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--source", type=Path, required=True, help="an archive of llama.cpp's source")
    parser.add_argument("--model", type=Path, required=True, help="a trained model")
    parser.add_argument("--fault", action="append", choices=_FAULTS)
    arguments = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        lab, met = llama_lab(Path(folder), arguments.source, 1), []
        lab.host["models"] = [str(arguments.model.absolute())]
        say(f"{cpu_name()}, CPU backend, {arguments.model.name}")
        for fault in arguments.fault or _FAULTS:
            suite, settings = (
                ("server", _SERVER) if fault == "lost cache" else ("output", {"context": 128, "ubatch": 64})
            )
            lab.config["suites"] = {suite: {**settings, "threads": 1}}
            met += [target("a good night is quiet", not culprits(lab.night())), drill(lab, fault)]
        return not all(met)


if __name__ == "__main__":
    sys.exit(main())
