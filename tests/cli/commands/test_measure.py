import json
import signal
import subprocess
import sys

import pytest

from gpubench_ops.cli.main import main
from tests.host.watching import Sleep, eventually


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr("gpubench_ops.host.gpus.SOURCES", [])


def measure(capfd, *words):
    code = main(["measure", "--json", *words])
    printed = capfd.readouterr()
    return code, json.loads(printed.out), printed.err


def test_json_is_alone_on_stdout_and_missing_vram_has_a_reason(capfd):
    code, document, err = measure(
        capfd, "--", "sh", "-c", 'sleep 0.2; echo "$@"', "sh", "--json", "--", "$HOME"
    )
    assert (code, document["status"], document["exit_code"]) == (0, "ok", 0)
    assert document["wall_s"] >= 0.2
    assert document["peak_vram_mib"] is None
    assert "no GPU" in document["unknown"]["peak_vram_mib"]
    assert err == "--json -- $HOME\n"


def test_without_json_each_stream_stays_its_own(capfd):
    assert main(["measure", "sh", "-c", "echo result; echo banner >&2"]) == 0
    printed = capfd.readouterr()
    assert printed.out == "result\n"
    assert printed.err.split()[:3] == ["banner", "status", "ok"]
    assert "peak VRAM       unknown: no GPU" in printed.err


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("echo 'cudaMalloc failed: out of memory' >&2; exit 1", "out_of_memory"),
        ("echo 'torch.OutOfMemoryError: CUDA out of memory.' >&2; exit 1", "out_of_memory"),
        ("echo vk::DeviceLostError; exit 134", "device_lost"),
        ("echo 'failed to initialize ROCm: no ROCm-capable device is detected'", "cpu_fallback"),
        ("kill -SEGV $$", "crashed"),
        ("no-such-program", "environment_error"),
        ("echo 'test of: failed to load model ... passed'", "ok"),
    ],
)
def test_the_status_is_classified(capfd, script, status):
    code, document, _ = measure(capfd, "--", "sh", "-c", script)
    assert (code, document["status"]) == (int(status != "ok"), status)


def test_a_timeout_is_a_failed_measurement(capfd):
    code, document, _ = measure(capfd, "--timeout", "0.2", "--", "sleep", "200")
    assert (code, document["status"]) == (1, "timeout")


@pytest.mark.parametrize(
    ("words", "cause"), [(["--"], "name the command"), (["--gpu", "c1:00.0", "true"], "not there")]
)
def test_bad_usage(capfd, words, cause):
    code, document, _ = measure(capfd, *words)
    assert code == 2
    assert cause in document["error"]


@pytest.mark.parametrize("timeout", ["0", "-1", "nan", "5m"])
def test_a_bad_timeout_is_refused(capfd, timeout):
    with pytest.raises(SystemExit, match="2"):
        main(["measure", f"--timeout={timeout}", "--", "true"])
    assert "--timeout" in capfd.readouterr().err


def test_sigterm_ends_the_command_too():
    sleep = Sleep()
    command = [sys.executable, "-m", "gpubench_ops", "measure", "--", "sh", "-c", f"trap '' TERM; {sleep}"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as gpubench:
        eventually(sleep.running)
        gpubench.send_signal(signal.SIGTERM)
    assert gpubench.returncode == 130
    assert not sleep.running()


@pytest.mark.parametrize(("exit_code", "status"), [(0, "ok"), (139, "crashed")])
def test_printing_of_a_crash_is_no_crash(capfd, exit_code, status):
    code, document, _ = measure(capfd, "sh", "-c", f"echo Segmentation fault; exit {exit_code}")
    assert (code, document["status"]) == (bool(exit_code), status)
