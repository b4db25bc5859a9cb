"""Times operations or convolutions on so many nights in a row with nothing changed, and counts the alerts.

python -m benchmarks.detection.unchanged_rounds measure FOLDER   # on the GPU, with a config whose suite is ops or conv
python -m benchmarks.detection.unchanged_rounds judge FOLDER     # anywhere, with an empty GPUBENCH_HOME
"""

import argparse
import shutil
import statistics
from collections import defaultdict
from datetime import timedelta
from pathlib import Path

from gpubench_ops.alerts.detection import analyse
from gpubench_ops.alerts.listing import list_alerts
from gpubench_ops.config import load_config
from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.night.cases import CaseSelection, Catalogue
from gpubench_ops.night.spool import load_spool, spool_folder
from gpubench_ops.records import Purpose, Result, new_id, utc_now
from gpubench_ops.runner.measuring import measure
from gpubench_ops.suites.conv.replay import CONV_US
from gpubench_ops.suites.ops.settings import OP_US
from gpubench_ops.warehouse import open_warehouse

_TIMES = (OP_US.name, CONV_US.name)


def measure_rounds(config_path: Path, folder: Path, rounds: int) -> None:
    """The first night chooses and checks the cases, and the others time the same ones."""
    config, first = load_config(config_path), utc_now().date() - timedelta(rounds)
    job = (
        Catalogue(config, next(iter(config.hosts)), first, Purpose.NIGHTLY, CaseSelection())
        .candidates()[0]
        .job
    )
    for number in range(rounds):
        result = measure(job.replace(id=new_id(), night=first + timedelta(number)), folder)
        job = job.replace(points=[one.point for one in result.measurements if one.metric in _TIMES])
        print(number + 1, result.in_words, result.finished_at - result.started_at)


def judge_rounds(folder: Path) -> None:
    results = [Result.model_validate_json(path.read_bytes()) for path in folder.glob("*/result.json")]
    warehouse, values, raised = open_warehouse(), defaultdict(list), set()
    for result in sorted(results, key=lambda one: one.job.night):
        shutil.copytree(folder / result.id, spool_folder() / result.id)
        load_spool(warehouse)
        analyse(warehouse, AlertSettings())
        with warehouse.reading() as session:
            raised |= {alert.id for alert in list_alerts(session).alerts}
        for one in (one for one in result.measurements if one.metric in _TIMES and one.value):
            values[one.test].append(one.value or 0)
    for name, own in values.items():
        print(f"{statistics.stdev(own) / statistics.fmean(own):6.2%} between {len(own)} rounds  {name}")
    print(f"{len(raised)} alerts in {len(results)} rounds of {len(values)} cases")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=["measure", "judge"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--config", type=Path, default=Path("gpubench.yaml"))
    parser.add_argument("--rounds", type=int, default=20)
    given = parser.parse_args()
    if given.step == "measure":
        measure_rounds(given.config, given.folder.absolute(), given.rounds)
    else:
        judge_rounds(given.folder)
