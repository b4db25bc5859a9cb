"""A made-up warehouse with something for every page. Whatever a user can name is named like an attack."""

from datetime import UTC, datetime, timedelta

from sqlalchemy import select

from gpubench_ops.alerts.detection import analyse
from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.llama.gguf.metadata import read_metadata
from gpubench_ops.llama.memory.layout import memory_layout
from gpubench_ops.records import Purpose, Status
from gpubench_ops.records.bisection import Bisection, BisectionStep
from gpubench_ops.records.change import Basis, Comparison, Gate, Part, SeriesChange
from gpubench_ops.records.result import Run, Telemetry, TracePoint
from gpubench_ops.suites.conv.records import ConvCollection, ConvShape, ConvUse, ConvVersion
from gpubench_ops.suites.conv.versions import store_version
from gpubench_ops.suites.vram_sweep.assessment import assess
from gpubench_ops.suites.vram_sweep.formula import BatchRun
from gpubench_ops.warehouse.loading import load_plan, load_results
from gpubench_ops.warehouse.stored_comparisons import store_comparison
from gpubench_ops.warehouse.tables.alerts import Alert, BisectionRow
from tests import made
from tests.alerts.histories import add, noisy, switching
from tests.llama.simulated_sweeps import simulated_sweep

SCRIPT = "<script>document.title='broken'</script>"
LINK = '<a href="/elsewhere">amdvlk</a>'
LAST = 29
TRACED = "7" * 32
FLAT = ConvShape(2, 8, 6, 4, (3, 5), (56, 40), (28, 32), (2, 1), (1, 3), (1, 2))
DEEP = ConvShape(1, 1, 8, 3, (3, 1, 1), (9, 7, 7), (4, 7, 7), (2, 1, 1), (1, 1, 1), (0, 0, 0))


def collection(*shapes):
    return ConvCollection(method="trace", uses=[ConvUse(shape, SCRIPT, "fp16", "fwd") for shape in shapes])


def fill(warehouse, gguf):
    """Series 1 drops by a tenth with a new driver on night 20, which is alert 1. Series 2 holds."""
    upgrade = switching(20, driver=("570", "580"), build=("aaaaaaa", "aaaaaaa"))
    add(warehouse, noisy(100, 20) + noisy(90, 10), model=SCRIPT, fingerprint=upgrade)
    add(warehouse, noisy(120, 30), model=SCRIPT, environment=LINK, fingerprint=upgrade)
    with warehouse.writing() as session:
        _troubles(session)
        _memory(session, gguf)
        _datasets(session)
        _verdict(session)
    analyse(warehouse, AlertSettings())
    with warehouse.writing() as session:
        step = BisectionStep(
            commit="b" * 40, against="a" * 40, subject=SCRIPT, verdict="bad", change_pct=-9.9
        )
        bisection = Bisection(case=SCRIPT, good="a" * 40, bad="c" * 40, commits=8, steps=(step,))
        session.add(BisectionRow(id="search", document=bisection.model_dump(mode="json")))
        session.flush()
        session.scalars(select(Alert).filter_by(kind="regression")).one().bisection_id = "search"


def _troubles(session):
    trace = [TracePoint(at_s=at, vram_mib=100 * at, clock_mhz=1980) for at in range(5)]
    telemetry = Telemetry(peak_vram_mib=400, trace=trace)
    run = Run(
        label=SCRIPT, command=("llama-bench", SCRIPT), status="crashed", log="0.log", telemetry=telemetry
    )
    crash = made.result(
        made.job(LAST, model="crasher"),
        [Status.CRASHED],
        id=TRACED,
        detail=f"segfault in {SCRIPT}",
        runs=[run],
        facts={"mode": SCRIPT},
        fingerprint={SCRIPT: SCRIPT},
    )
    absurd = made.result(made.job(LAST, model="absurd"), [float("inf")])
    load_results(session, [crash], {}, lambda result: {"0.log": f"loading {SCRIPT}\n".encode()})
    load_results(session, [absurd], {(absurd.id, 0): "not a finite number"})
    lost, late = made.job(LAST, model="lost"), made.job(LAST, model="late")
    load_plan(session, [crash.job, absurd.job, lost, late], {late.id: "the window is full"})


def _memory(session, gguf):
    readings = [BatchRun(batch_size=batch, mib=800 + 150 * batch) for batch in (32, 64, 128, 220)]
    job = made.job(3, suite="vram_sweep", model=SCRIPT, points=(), purpose=Purpose.MANUAL)
    fitted = made.result(
        job, [], facts={"assessment": assess(readings, [14_400], {}).model_dump(mode="json")}
    )
    swept = simulated_sweep(memory_layout(read_metadata(gguf)), 300, purpose=Purpose.MANUAL)
    load_results(session, [fitted, swept], {})


def _datasets(session):
    wide = FLAT._replace(batch=16)
    versions = {
        "first": (collection(FLAT, DEEP), {"added": (FLAT, DEEP)}),
        "second": (collection(wide, DEEP), {"added": (wide,), "removed": (FLAT,)}),
        "refused": (collection(DEEP), {"refusals": (f"it shrank {SCRIPT}",)}),
    }
    for name, (shapes, fields) in versions.items():
        version = ConvVersion(folder="/on/another/host", sha256="0" * 64, rows_2d=1, rows_3d=1, **fields)
        store_version(session, name, version, shapes)


def _verdict(session):
    names = {"suite": "gdn", "model": SCRIPT, "test": "pp512"}
    sizes = {"old": 100, "new": 90, "change_pct": -10, "low_pct": -11, "high_pct": -9, "confidence": 0.95}
    speed = {**names, "metric": "tokens_per_s", "unit": "tokens/s"}
    sides = {"by": "driver", "old": "570", "new": "580"}
    no_partner = {made.FIRST_NIGHT - timedelta(days=1): [SCRIPT]}
    verdict = Comparison(
        **sides,
        evidence="a backfill",
        series=[
            SeriesChange(**speed, **sizes, outcome="worse", pairs=3),
            SeriesChange(
                **speed, outcome="newly failing", new_basis=Basis(failure="device_lost", reason=SCRIPT)
            ),
        ],
        gate=Gate(result="fail", tolerance_pct=5, reasons=[SCRIPT]),
        parts=[Part(**sides, host="box", changed={"driver": ("570", "580")}, no_partner=no_partner)],
        result_ids=[TRACED],
        dates=[made.FIRST_NIGHT],
        id="upgrade",
        made_at=datetime.now(UTC),
    )
    store_comparison(session, verdict)
