import re

import pytest

from gpubench_ops.llama.gguf.metadata import read_metadata
from gpubench_ops.llama.memory.layout import memory_layout
from gpubench_ops.llama.memory_sizes import RunShape, exact_mib
from tests import made
from tests.conftest import REPOSITORY
from tests.llama.simulated_sweeps import simulated_sweep


def test_the_python_example_runs_as_printed(warehouse, gdn_model):
    layout = memory_layout(read_metadata(gdn_model))
    made.store(warehouse, [simulated_sweep(layout, 100)])
    (example,) = re.findall(r"(?s)```python\n(.*?)```", (REPOSITORY / "docs/llama-memory.md").read_text())
    assert "from gpubench_ops.llama.memory_fit import will_it_fit" in example
    assert "from gpubench_ops.llama.memory_sizes import RunShape" in example
    with warehouse.reading() as session:
        exec(example, names := {"session": session})
    fit = names["fit"]
    assert fit.fits and fit.calibrated_by.startswith("radv on box")
    assert fit.total_mib - fit.overhead_mib == pytest.approx(exact_mib(layout, RunShape(32768)), abs=0.02)
