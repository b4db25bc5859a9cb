"""Whole nights across upgrades of real llama.cpp builds, which take the old build's libraries away."""

import os
import shutil
import subprocess
from datetime import timedelta

from gpubench_ops.alerts.listing import list_alerts
from gpubench_ops.experiments.investigation import follow_up_night
from gpubench_ops.records import Purpose, Status, utc_now
from gpubench_ops.records.libraries import library_changes
from gpubench_ops.warehouse import open_warehouse
from tests import container_fixtures as containers
from tests.container_fixtures import busybox_image, engine  # noqa: F401
from tests.fake_machine import HOST, stored_results
from tests.llama.compiled_install import libraries, library
from tests.llama.gguf_models import write_model
from tests.official_image import IMAGE, import_official_image

PROGRAMS = ("llama-bench", "llama-completion")


def configure(machine, prompt, **environment):
    shutil.rmtree(machine.folder / "models")
    (machine.folder / "models").mkdir()
    write_model("grouped", machine.folder / "models")
    machine.environments = {"own": {"backend": "cpu", **environment}}
    sizes = {"other_prompts": [prompt], "prompts": [prompt], "generations": [], "samples": 2, "threads": 1}
    machine.write_config(gdn=sizes, alerts={"confirm_minutes": 0.001})


def night(machine, days_ago):
    """Returns the results of tonight's build, and those of its control."""
    date = utc_now().date() - timedelta(days=days_ago)
    machine.run_night(date)
    follow_up_night(machine.config, open_warehouse(), HOST, within_window=False)
    results = [result for result in stored_results() if result.job.night == date]
    return [
        [r for r in results if r.job.purpose is purpose] for purpose in (Purpose.NIGHTLY, Purpose.CONTROL)
    ]


def side(results):
    """Returns the build and the libraries that all of a side's processes ran with."""
    assert [result.detail for result in results if result.status is not Status.OK] == []
    (only,) = {(result.fingerprint.build, libraries(result)) for result in results}
    return only


def link_or_copy(source, target):
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy(source, target, follow_symlinks=False)


def test_a_control_starts_after_an_upgrade_that_replaces_mkl(machine, llama_builds, tmp_path):
    def install(build):
        shutil.rmtree(tmp_path / "opt", ignore_errors=True)
        prefix = llama_builds[build].parent
        for file in (*prefix.glob("lib/*.so*"), *(prefix / "bin" / name for name in PROGRAMS)):
            (tmp_path / "opt" / file.parent.name).mkdir(parents=True, exist_ok=True)
            link_or_copy(file, tmp_path / "opt" / file.relative_to(prefix))

    configure(machine, 64, bin_dir=str(tmp_path / "opt/bin"))  # MKL gets only batches of 32 and more
    install("7423")
    first, _ = side(night(machine, 3)[0])
    install("9222")
    new, old = map(side, night(machine, 2))
    assert old[0] == first != new[0]
    assert "libmkl_rt.so.2 replaced by libmkl_rt.so.3" in library_changes(old[1], new[1])

    (tmp_path / "opt/lib/libmkl_rt.so.3").unlink()
    library(
        tmp_path / "opt/lib/libmkl_rt.so.3",
        "__attribute__((constructor)) void f(void) { *(volatile int *) 0 = 1; }",
    )
    night(machine, 1)
    with open_warehouse().reading() as session:
        (alert,) = (alert for alert in list_alerts(session).alerts if alert.kind == "failure")
    assert list(alert.changed) == ["libraries"]
    assert library_changes(*alert.changed["libraries"]) == "libmkl_rt.so.3 changed"


def test_a_control_starts_after_an_official_image_is_replaced(
    machine,
    llama_builds,
    engine,  # noqa: F811
    busybox_image,  # noqa: F811
    tmp_path,
):
    configure(machine, 8, kind="podman", image=IMAGE, bin_dir="/app")
    replaced = import_official_image(tmp_path / "old", llama_builds["9222"], PROGRAMS, engine / "busybox")
    elsewhere = subprocess.run(
        ["podman", "run", "--rm", "-w", "/", IMAGE, "/app/llama-bench"], capture_output=True
    )
    assert b"cannot open shared object file" in elsewhere.stderr
    first, _ = side(night(machine, 2)[0])
    import_official_image(tmp_path / "new", llama_builds["current"], PROGRAMS, engine / "busybox")
    containers.run("podman", "rmi", replaced)
    new, old = map(side, night(machine, 1))
    assert old[0] == first != new[0]
    assert "libmkl_rt.so.3" in old[1] and "libmkl_rt.so.3" not in new[1]
