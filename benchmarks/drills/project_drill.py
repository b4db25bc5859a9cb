"""Are a slow commit and a memory-hungry one named in a project that is not llama.cpp? It needs cargo.

A small Rust program times its own work. After some unchanged nights eight commits land: one doubles the work of a
sample, and another doubles the memory.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

from benchmarks.common.drill_lab import Lab, culprits
from benchmarks.common.targets import say, target
from gpubench_ops.host.machine import cpu_name

_MANIFEST = '[package]\nname = "trainer"\nversion = "0.1.0"\nedition = "2021"\n'
_PROGRAM = """use std::{hint::black_box, time::Instant};
fn main() {
    let weights = black_box(vec![1u8; MIB << 20]);
    let (started, mut samples, mut state) = (Instant::now(), 0u64, 1u64);
    while started.elapsed().as_millis() < 300 {
        for _ in 0..STEPS {
            state = black_box(state.wrapping_mul(6364136223846793005).wrapping_add(weights[0] as u64));
        }
        samples += 1;
    }
    println!("rate: {}", samples as f64 / started.elapsed().as_secs_f64());
}
"""
_BENCHMARK = {
    "source": "drill",
    "build": "cargo build --release --offline",
    "command": "target/release/trainer",
    "metrics": {"samples_per_s": {"better": "higher", "unit": "samples/s", "pattern": "rate: ([0-9.]+)"}},
}
_COMMITS = 8


def commit(lab: Lab, subject: str, *, slow: bool = False, hungry: bool = False) -> str:
    (lab.repository / "src").mkdir(exist_ok=True)
    (lab.repository / "Cargo.toml").write_text(_MANIFEST)
    program = _PROGRAM.replace("STEPS", str(100_000 << slow)).replace("MIB", str(32 << hungry))
    (lab.repository / "src/main.rs").write_text(program)
    return lab.commit(subject)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, default=6, help="unchanged ones")
    arguments = parser.parse_args()
    say(cpu_name())
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(
            Path(folder), {"environments": {"cpu": {}}}, {"command": {"benchmarks": {"trainer": _BENCHMARK}}}
        )
        for night in range(arguments.nights):
            commit(lab, f"Change nothing on night {night}")
            lab.night()
        quiet = target(
            f"{arguments.nights} unchanged nights send nothing: {len(lab.messages)}", not lab.messages
        )
        slow_at, hungry_at = random.Random(0).sample(range(_COMMITS), 2)
        commits = [
            commit(lab, f"Change {n + 1}", slow=n >= slow_at, hungry=n >= hungry_at) for n in range(_COMMITS)
        ]
        named = set(culprits(lab.night()))
    return not (
        target("both commits are named, and no other", named == {commits[slow_at], commits[hungry_at]})
        and quiet
    )


if __name__ == "__main__":
    sys.exit(main())
