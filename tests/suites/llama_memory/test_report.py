import re

from gpubench_ops.llama.gguf.metadata import read_metadata
from gpubench_ops.llama.memory.layout import memory_layout
from gpubench_ops.records import Run, Status, Telemetry
from gpubench_ops.suites.llama_memory.report import sweep_report
from gpubench_ops.warehouse.results import StoredResult
from tests.llama.simulated_sweeps import simulated_sweep


def report(model, quarantined=None, changes=None, **sweep):
    result = simulated_sweep(memory_layout(read_metadata(model)), 100, **sweep).replace(**changes)
    return re.sub(" +", " ", sweep_report(StoredResult(result, quarantined or {})))


def test_peaks_bounds_and_advice(gdn_model):
    run = Run(label="", status=Status.OK, telemetry=Telemetry(total_vram_mib=16000))
    markdown = report(gdn_model, {1: "shared the GPU"}, {"runs": (run,)}, fails_at=16384)
    assert "| 2048 | 512 | f16 | 106.90 | 6.9 | 100.00 |" in markdown
    assert "107.90 (quarantined)" in markdown
    assert "| 16384 | 512 | f16 | out of memory | - | - |" in markdown
    assert "(14,400 MiB): 16,128" in markdown


def test_a_cpu_sweep_of_an_unknown_architecture(gdn_model):
    markdown = report(gdn_model, changes={"facts": {}}, name="cpu")
    assert "Peak host memory" in markdown
    assert "| 106.90 | - | - |" in markdown
