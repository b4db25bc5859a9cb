"""On a real GPU: what is told when an environment's own llama.cpp is upgraded, with nothing planted?

After some nights on `--bin-dir`, the environment moves to `--new-bin-dir`. Its control is the copy that gpubench
kept of the old programs. The drill prints each message, and exits 1 if the control did not run.
"""

import sys
import tempfile
from pathlib import Path

from drill_lab import Lab
from llama_jobs import llama_parser
from torch_jobs import say, target

from gpubench_ops.host.gpus import find_gpus
from gpubench_ops.night.inventory import backend_of_programs
from gpubench_ops.records import Purpose


def main() -> int:
    parser = llama_parser(__doc__)
    parser.add_argument("--new-bin-dir", type=Path, required=True)
    parser.add_argument("--nights", type=int, default=2, help="before the upgrade")
    parser.add_argument("--confirm-minutes", type=float, help="the time for re-runs")
    arguments = parser.parse_args()
    say(", ".join(f"{gpu.identity.name}, driver {gpu.fingerprint()['driver']}" for gpu in find_gpus()))
    old = arguments.bin_dir.absolute()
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
        for _ in range(arguments.nights):
            lab.night()
        environment["bin_dir"] = str(arguments.new_bin_dir.absolute())
        lab.night()
        return not target(
            f"the kept copy ran as the control: {lab.runs(Purpose.CONTROL)} jobs",
            bool(lab.runs(Purpose.CONTROL)),
        )


if __name__ == "__main__":
    sys.exit(main())
