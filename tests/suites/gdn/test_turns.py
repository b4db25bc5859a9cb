"""The turns of a real llama-server."""

import pytest

from gpubench_ops.experiments.turns import with_server
from gpubench_ops.records import TOKENS_PER_S
from gpubench_ops.runner.attempt import attempt
from gpubench_ops.runner.measuring import prepared
from gpubench_ops.runner.registry import all_suites
from gpubench_ops.suites.gdn.suite import GdnSettings
from tests.llama.gguf_models import write_model
from tests.llama_jobs import job_for


@pytest.mark.parametrize("build", ["5649", "9222", "current"])
def test_a_model_that_says_half_characters_still_takes_turns(llama_builds, tmp_path, build):
    settings = GdnSettings(threads=1)
    points = [TOKENS_PER_S.at(test, **settings.params()) for test in ("pp16", "tg16", "tg16 @ d64")]
    job = with_server(job_for("gdn", llama_builds[build], write_model("grouped", tmp_path)))
    job, speeds = job.replace(points=points), []
    with (
        attempt(job, tmp_path) as this,
        prepared(job, this, lambda _: None, lambda: None) as bench,
        all_suites()["gdn"].resident(job, settings, bench) as loaded,
    ):
        turn = loaded()
        speeds += [turn(point)[point] for point in points for _ in range(10)]
    assert len(speeds) == 30 and min(speeds) > 0, this.result.detail
