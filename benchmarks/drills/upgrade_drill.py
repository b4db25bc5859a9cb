"""On a real GPU: what is told when an environment's own llama.cpp is upgraded, with nothing planted?

After some nights on `--bin-dir`, the environment moves to `--new-bin-dir`. Its control is the copy that gpubench
kept of the old programs. The drill prints each message, and exits 1 if the control did not run.

With `--in-place`, the folder above each holds a whole installation, as a conda environment does. A copy of the old
one is deleted and the new one takes its place, so the control needs its own copies of the libraries that went.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.common.drill_lab import Lab
from benchmarks.common.llama_jobs import llama_parser
from benchmarks.common.targets import say, target
from gpubench_ops.host.gpus import find_gpus
from gpubench_ops.night.inventory import backend_of_programs
from gpubench_ops.records import Purpose
from gpubench_ops.warehouse.results import read_results
from gpubench_ops.warehouse.tables.results import ResultRow


def install(bin_dir: Path, prefix: Path) -> str:
    """Puts an installation in the place of the last one, and returns its folder of programs."""
    before = {path.name for path in prefix.rglob("*.so*")}
    shutil.rmtree(prefix, ignore_errors=True)
    shutil.copytree(bin_dir.parent, prefix, symlinks=True)
    if gone := before - {path.name for path in prefix.rglob("*.so*")}:
        say(f"The upgrade removes {', '.join(sorted(gone))}")
    return str(prefix / bin_dir.name)


def main() -> int:
    parser = llama_parser(__doc__)
    parser.add_argument("--new-bin-dir", type=Path, required=True)
    parser.add_argument("--nights", type=int, default=2, help="before the upgrade")
    parser.add_argument("--confirm-minutes", type=float, help="the time for re-runs")
    parser.add_argument("--in-place", action="store_true", help="delete the old programs and libraries")
    parser.add_argument("--keep", type=Path, metavar="FILE", help="gets the warehouse")
    arguments = parser.parse_args()
    say(", ".join(f"{gpu.identity.name}, driver {gpu.fingerprint()['driver']}" for gpu in find_gpus()))
    old, new = arguments.bin_dir.absolute(), arguments.new_bin_dir.absolute()
    environment = {"bin_dir": str(old), "backend": backend_of_programs(old)}
    host = {
        "gpus": {"gpu0": {}},
        "models": [str(arguments.model.absolute())],
        "environments": {"own": environment},
    }
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(
            Path(folder),
            host,
            {"gdn": {"prompts": [512], "sweep_ubatches": [], "threads": arguments.threads}},
        )
        lab.config["alerts"]["confirm_minutes"] = arguments.confirm_minutes
        for bin_dir, nights in ((old, arguments.nights), (new, 1)):
            prefix = Path(folder) / "installed"
            environment["bin_dir"] = install(bin_dir, prefix) if arguments.in_place else str(bin_dir)
            for _ in range(nights):
                lab.night()
        with lab.warehouse.reading() as session:
            controls = read_results(session, ResultRow.purpose == Purpose.CONTROL.value)
        if arguments.keep:
            lab.keep(arguments.keep)
        ran = sum(bool(stored.valid) for stored in controls)
        return not target(
            f"the kept copy ran as the control: {ran} jobs of {len(controls)}", 0 < ran == len(controls)
        )


if __name__ == "__main__":
    sys.exit(main())
