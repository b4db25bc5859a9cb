"""Chat, the image and the soak, on a fake llama-server whose faults are set, and on real builds."""

import shutil

import pytest

from gpubench_ops.quality import gate
from gpubench_ops.records import Status
from gpubench_ops.runner.bench import Server
from gpubench_ops.runner.measuring import measure
from gpubench_ops.runner.registry import all_suites
from gpubench_ops.runner.suite import Case
from gpubench_ops.suites.server import real_use
from gpubench_ops.suites.server.soak import growth_kib
from tests import fake_llama
from tests.llama.gguf_models import write_gguf, write_model
from tests.llama_jobs import IdleGpu, job_for, set_gpus

CHATS, WRONG = ("chat", "chat-template", "tool-call"), Status.WRONG_OUTPUT


@pytest.fixture
def run(tmp_path, gdn_model):
    def run(tests, programs=None, *, model=gdn_model, backend="cpu", flags=None, **behaviour):
        behaviour |= {"devices": ""} if backend == "cpu" else {}
        programs = programs or fake_llama.install(tmp_path / "bin", pp=10**6, tg=10**6, **behaviour)
        job = job_for("server", programs, model, backend=backend, threads=1, timeout_s=20)
        points = [point for point in job.points if point.test in tests]
        result = measure(job.replace(points=points, flags=flags or {}), tmp_path / "out")
        assert gate.quarantine([result]) == {}
        return [m.value if m.status is Status.OK else m.status for m in result.measurements]

    return run


@pytest.mark.parametrize(
    ("fault", "whole_streamed_template_call"),
    [
        ("", [100, 100, 100, 100]),
        ("weak", [100, 100, 100, None]),
        ("unparsed", [0, 0, 100, 0]),
        ("404", [0, 0, 0, 0]),
        ("500", [WRONG, WRONG, 0, 0]),
        ("no_text", [WRONG, WRONG, 100, 100]),
        ("no_end", [100, WRONG, 100, 100]),
        ("forgets", [100, 100, 0, 100]),
        ("not_opened", [100, 100, 0, 100]),
        ("no_call", [100, 100, 100, 0]),
        ("cut_call", [100, 100, 100, 0]),
    ],
)
def test_the_form_of_replies(run, fault, whole_streamed_template_call):
    assert run(CHATS, chat=fault) == whole_streamed_template_call


def test_a_leak_is_measured_and_none_is_the_least_value(run):
    assert run(["soak"], leak_kib=200) == [pytest.approx(200, rel=0.1)]
    assert run(["soak"]) == [32]


def test_a_leak_on_the_gpu_is_a_series_of_its_own(run, monkeypatch):
    set_gpus(monkeypatch, IdleGpu())
    readings = iter(range(1000, 2000, 8))
    monkeypatch.setattr(Server, "vram_mib", lambda _: next(readings))
    assert run(["soak"], backend="vulkan") == [32, 256]  # 8 MiB in 32 requests


def test_memory_that_is_taken_once_is_no_leak():
    assert growth_kib([900, 900, 1400, 1400, 1400, 1460, 1460, 1460], 32) == 0
    assert growth_kib([900, None, 900], 32) is None


def test_a_crash_in_the_soak_keeps_the_chats(run):
    assert run(["chat", "soak"], fault="crash", fault_when="request 2") == [100, 100, Status.CRASHED]


def test_a_preset_that_turns_the_prompt_cache_on_has_no_soak(gdn_model):
    job = job_for("server", "/none", gdn_model)
    cases = [
        all_suites()["server"].under(Case(job.model, job.points), f) for f in ({"cram": 64}, {"poll": 0})
    ]
    assert [any(point.test == real_use.SOAK for point in case.points) for case in cases] == [False, True]


@pytest.mark.parametrize("build", ["5649", "9222", "current"])
def test_a_real_server_with_a_random_model_fails_nothing(run, llama_builds, tmp_path, build):
    model = write_model("grouped", tmp_path)
    *chats, call, growth = run([*CHATS, "soak"], llama_builds[build], model=model)
    assert (chats, call in (0, None), growth) == ([100] * 3, True, 32)


def test_a_real_server_whose_template_does_not_open_the_reply(run, llama_builds):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    assert run(CHATS[:2], llama_builds["current"], flags={"chat_template": template}) == [100, 100, 0]


def test_only_the_models_own_projector_is_tried_and_one_that_does_not_load_fails_nothing(
    run, llama_builds, gdn_model, tmp_path
):
    model = shutil.copy(gdn_model, tmp_path / "model.gguf")
    for name, width in (("mmproj-another.gguf", 128), ("model-mmproj.gguf", 256)):
        assert run(["image"], llama_builds["current"], model=model) == []
        keys = {"has_vision_encoder": True, "vision.projection_dim": width}
        write_gguf(tmp_path / name, "clip", keys, {"v.weight": (32,)})
    assert run(["chat", "image"], llama_builds["current"], model=model) == [100, 100, 0]
