import itertools
import re
import shutil
import struct
from types import SimpleNamespace

import psutil
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.analysis.attribution import cause_of, changed_fields
from gpubench_ops.config.schema import GpuConfig
from gpubench_ops.doctor.bundle import write_bundle
from gpubench_ops.host.gpus import amdgpu
from gpubench_ops.host.gpus.device import Unreadable, if_readable
from gpubench_ops.host.gpus.drm_clients import parse_fdinfo
from gpubench_ops.host.vram_watch import VramWatch
from gpubench_ops.night.gpu_health import why_busy
from gpubench_ops.records import Place
from gpubench_ops.starter_config import Found, starter_config
from tests.host.watching import run
from tests.llama.tiny_source import write_tree

ADDRESS = "0000:c1:00.0"
DISCRETE = f"DRIVER=amdgpu\nPCI_ID=1002:744C\nPCI_SLOT_NAME={ADDRESS}\n"


def sizes(**regions):
    return {
        f"mem_info_{region}_{figure}": str(mib * 2**20)
        for region, both in regions.items()
        for figure, mib in zip(("used", "total"), both, strict=True)
    }


def real_gpu(shared_data, root, name):
    shutil.copytree(shared_data / "telemetry/amdgpu_sysfs" / name, root / "sys/class/drm")
    (gpu,) = amdgpu.find(root)
    return gpu


def made_gpu(root, **files):
    card = {"uevent": f"DRIVER=amdgpu\nPCI_SLOT_NAME={ADDRESS}\n", **files}
    write_tree(root / "sys/class/drm/card1/device", card)
    (gpu,) = amdgpu.find(root)
    return gpu


def open_file(root, pid, number, fdinfo, target="/dev/dri/renderD128"):
    write_tree(root / f"proc/{pid}", {f"fdinfo/{number}": fdinfo})
    (root / f"proc/{pid}/fd").mkdir(exist_ok=True)
    (root / f"proc/{pid}/fd/{number}").symlink_to(target)


def client(number, mib, address=ADDRESS):
    return f"drm-pdev:\t{address}\ndrm-client-id:\t{number}\ndrm-resident-gtt:\t{mib} MiB\n"


@pytest.mark.parametrize(
    ("name", "address", "used", "total", "power", "heat", "clock"),
    [
        ("strixpoint", "0000:c1:00.0", 4255, 16191, 9.087, 38, 848),
        ("phoenix", "0000:64:00.0", 1416, 34074, 3.103, 25, 800),
        ("rx580", "0000:09:00.0", 512, 4096, 41.045, 44, 798.08),
        ("r7-240", "0000:01:00.0", 472, 2048, None, 52, 400),
    ],
)
def test_real_sysfs_trees(shared_data, tmp_path, name, address, used, total, power, heat, clock):
    gpu = real_gpu(shared_data, tmp_path, name)
    assert (gpu.identity.address, round(gpu.used_mib()), round(gpu.total_mib())) == (address, used, total)
    assert (if_readable(gpu.power_w), gpu.temperature_c(), gpu.clock_mhz()) == (power, heat, clock)
    assert gpu.fingerprint()["performance_level"] == "auto"
    assert gpu.fingerprint()["power_limit_w"] == ("155" if name == "rx580" else None)
    with pytest.raises(Unreadable, match="energy1_input"):
        gpu.energy_j()


@pytest.mark.parametrize(
    ("name", "mib"),
    [("amdgpu_legacy_keys", (2068 + 8192) / 1024), ("amdgpu_new_and_legacy_keys", 544428 / 1024 + 22)],
)
def test_real_fdinfo(shared_data, name, mib):
    assert parse_fdinfo((shared_data / f"telemetry/fdinfo/{name}.txt").read_text()).memory_mib == mib


def test_a_model_in_an_apus_gtt_is_counted(shared_data, tmp_path):
    gpu = real_gpu(shared_data, tmp_path, "strixpoint")
    open_file(tmp_path, 70, 3, (shared_data / "telemetry/fdinfo/amdgpu_apu_24gb_model.txt").read_text())
    gpu.look_for_processes({70})
    assert round(gpu.processes()[70]) == 24_671


def test_each_client_of_this_gpu_counts_once(tmp_path):
    gpu = made_gpu(tmp_path)
    open_file(tmp_path, 70, 3, client(1, 100))
    open_file(tmp_path, 70, 4, client(1, 100))
    open_file(tmp_path, 70, 5, client(2, 20))
    open_file(tmp_path, 70, 6, client(3, 7000, address="0000:01:00.0"))
    open_file(tmp_path, 70, 7, client(4, 7000), target="/tmp/a-file")
    open_file(tmp_path, 80, 3, client(5, 9))
    gpu.look_for_processes(None)
    assert gpu.processes() == {70: 120, 80: 9}
    shutil.rmtree(tmp_path / "proc/80")
    gpu.look_for_processes(None)
    assert gpu.processes() == {70: 120}


def test_connectors_and_other_drivers_are_no_gpus(tmp_path):
    cards = {"card1-DP-1": "amdgpu", "card0": "i915"}
    for card, driver in cards.items():
        write_tree(tmp_path / "sys/class/drm" / card, {"device/uevent": f"DRIVER={driver}\nPCI_SLOT_NAME=0"})
    assert made_gpu(tmp_path).identity.address == ADDRESS


def test_throttling_is_a_limit_reached_or_else_unknown(tmp_path):
    hwmon = {"temp1_input": "99500", "temp1_crit": "100000", "power1_input": "50", "power1_cap": "100"}
    hot = made_gpu(tmp_path / "hot", **{f"hwmon/hwmon3/{name}": text for name, text in hwmon.items()})
    assert hot.throttling() == {"thermal slowdown"}
    assert if_readable(made_gpu(tmp_path / "mute").throttling) is None


def test_rocm_is_pointed_at_this_gpu(tmp_path):
    gpu = made_gpu(tmp_path, **{"drm/renderD129/dev": ""})
    nodes = {f"{node}/properties": f"drm_render_minor {minor}\n" for node, minor in enumerate([0, 128, 129])}
    write_tree(tmp_path / "sys/class/kfd/kfd/topology/nodes", nodes)
    assert gpu.selecting_variables() == {"ROCR_VISIBLE_DEVICES": "1"}


@given(
    st.integers(0, 2**20), st.integers(0, 2**20), st.sampled_from([("", 2**20), ("KiB", 1024), ("MiB", 1)])
)
def test_fdinfo_units(vram, gtt, unit):
    name, per_mib = unit
    text = f"drm-resident-vram:\t{vram * per_mib} {name}\ndrm-memory-gtt: \t{gtt * per_mib} {name}\n"
    assert parse_fdinfo(text + "drm-memory-vram:\t1 MiB\ndrm-memory-cpu:\t1 MiB").memory_mib == vram + gtt


@given(st.text())
def test_other_text_gives_no_figure(text):
    assert parse_fdinfo(text).memory_mib is None


@pytest.mark.parametrize("name", ["strixpoint", "phoenix", "rx580", "r7-240"])
def test_a_real_desktop_at_rest_is_idle_and_init_allows_for_it(shared_data, tmp_path, name):
    gpu = real_gpu(shared_data, tmp_path, name)
    assert why_busy(gpu, GpuConfig().named("gpu0")) is None
    assert gpu.shares_host_memory == (name in ("strixpoint", "phoenix"))
    written = yaml.safe_load(starter_config(Found([gpu], [], [], None, "vulkan")))
    (host,) = written["hosts"].values()
    assert gpu.used_mib() + 256 < host["gpus"]["gpu0"]["idle_mib"] < gpu.total_mib() / 2


def test_work_a_model_and_a_stated_limit_each_make_it_busy(tmp_path, monkeypatch):
    monkeypatch.setattr("gpubench_ops.night.gpu_health._ACTIVITY_S", 0.01)

    def busy(used_mib, busy_pct, **configured):
        files = sizes(vram=(used_mib, 24_000)) | {"uevent": DISCRETE, "gpu_busy_percent": str(busy_pct)}
        return why_busy(made_gpu(tmp_path, **files), GpuConfig(**configured).named("gpu0"))

    assert busy(900, 5) is None and "kept busy" in busy(900, 97)
    assert "20000 MiB" in busy(20_000, 0) and "900 MiB" in busy(900, 5, idle_mib=512)


@pytest.mark.parametrize(
    ("change", "is_busy"),
    [
        ({}, False),
        ({"mem_busy_percent": None}, False),
        ({"dram_mb_s": 2000}, False),
        ({"visible": False}, False),
        ({"visible": False, "mem_busy_percent": None}, True),
        ({"cpu_ticks": 10}, True),
        ({"engine_ns": 90_000_000}, True),
        ({"mem_busy_percent": "45"}, True),
        ({"dram_mb_s": 50_000}, True),
        ({"queue_on": "999"}, True),
        ({"gpu_busy_percent": "60"}, True),
    ],
)
def test_an_idle_hip_process_does_not_make_it_busy_but_any_sign_of_work_does(
    tmp_path, monkeypatch, change, is_busy
):
    now = {"gpu_busy_percent": "100", "mem_busy_percent": "0", "queue_on": "4321", "visible": True} | change
    files = {name: now[name] for name in ("gpu_busy_percent", "mem_busy_percent") if now[name]}
    gpu = made_gpu(
        tmp_path, **files, **sizes(vram=(900, 24_000)), uevent=DISCRETE, **{"drm/renderD128/dev": ""}
    )
    if "dram_mb_s" in now:
        table = struct.pack("<2x2B90xH168x", 3, 0, now["dram_mb_s"])
        (tmp_path / "sys/class/drm/card1/device/gpu_metrics").write_bytes(table)
    node = {"topology/nodes/1/properties": "drm_render_minor 128\n", "topology/nodes/1/gpu_id": "4321\n"}
    write_tree(tmp_path / "sys/class/kfd/kfd", {**node, "proc/70/queues/0/gpuid": now["queue_on"]})
    open_file(tmp_path, 80, 3, "")
    steps = itertools.count(1000)

    def let_time_pass(_=None):
        step = next(steps)
        stat = f"70 (a) b) S {'0 ' * 10}{step * now.get('cpu_ticks', 0)} 7 0 0"
        drawing = f"{client(1, 10)}drm-engine-compute:\t{step * now.get('engine_ns', 1000)} ns\n"
        write_tree(
            tmp_path / "proc", {"80/fdinfo/3": drawing, **({"70/stat": stat} if now["visible"] else {})}
        )

    let_time_pass()
    monkeypatch.setattr("gpubench_ops.night.gpu_health._ACTIVITY_S", 0)
    monkeypatch.setattr("gpubench_ops.host.gpus.hip_queues.time", SimpleNamespace(sleep=let_time_pass))
    assert bool(why_busy(gpu, GpuConfig().named("gpu0"))) == is_busy


@pytest.mark.parametrize(("device", "is_apu"), [("1586", True), ("744C", False)])
def test_an_apus_power_is_labelled_as_the_whole_chips(tmp_path, device, is_apu):
    files = {"uevent": DISCRETE.replace("744C", device), "hwmon/hwmon1/power1_average": "85000000"}
    seen = run("true", gpu=made_gpu(tmp_path, **files)).run.telemetry
    assert (seen.mean_power_w, seen.power_includes_cpu) == (85, is_apu)


def test_a_buffer_shared_with_the_compositor_counts_once(tmp_path):
    gpu = made_gpu(tmp_path, **sizes(vram=(100, 512), gtt=(300, 8000)))
    open_file(tmp_path, 70, 3, client(1, 380))
    open_file(tmp_path, 80, 3, client(2, 350))
    assert VramWatch(gpu, lambda pid: False).outcome().others_mib == 400


def test_a_discrete_card_counts_what_was_evicted_and_not_its_gtt(tmp_path):
    gpu = made_gpu(tmp_path, uevent=DISCRETE)
    open_file(tmp_path, 70, 3, client(1, 9000) + "drm-resident-vram: 3000 MiB\namd-evicted-vram: 500 MiB\n")
    gpu.look_for_processes({70})
    assert gpu.processes() == {70: 3500}


def test_only_the_jobs_fdinfo_is_read_and_only_when_memory_moves(tmp_path, monkeypatch):
    monkeypatch.setattr("gpubench_ops.host.gpus.drm_clients._FRESH_S", 3600)
    gpu = made_gpu(tmp_path, **sizes(vram=(0, 512), gtt=(30, 8000)))
    for pid in (70, 80):
        open_file(tmp_path, pid, 3, client(pid, 15))
    gpu.look_for_processes(None)
    gpu.look_for_processes({70})
    assert gpu.processes() == {70: 15, 80: 15}
    for pid in (70, 80):
        (tmp_path / f"proc/{pid}/fdinfo/3").write_text(client(pid, 50))
    assert gpu.processes() == {70: 15, 80: 15}
    made_gpu(tmp_path, **sizes(gtt=(100, 8000)))
    assert gpu.processes() == {70: 50, 80: 15}


def test_firmware_and_gtt_are_causes(tmp_path):
    def fingerprint(mes, gtt_mib):
        files = {"fw_version/mes_fw_version": mes, "fw_version/imu_fw_version": "0x00000000"}
        return made_gpu(tmp_path, **files, **sizes(gtt=(0, gtt_mib))).fingerprint()

    before, after = fingerprint("0x00000080", 126_976), fingerprint("0x00000083", 63_965)
    changed = changed_fields(before, after)
    assert changed == {"firmware_mes": ("0x00000080", "0x00000083"), "gtt_gib": ("124", "62")}
    assert cause_of(changed) == "host" and "firmware_imu" not in after


def test_a_sleeping_card_is_idle_and_is_opened_for_its_fingerprint(tmp_path):
    gpu = made_gpu(
        tmp_path, uevent=DISCRETE, **{"power/runtime_status": "suspended", "drm/renderD128/dev": ""}
    )
    node = write_tree(tmp_path / "dev/dri", {"renderD128": ""}) / "renderD128"
    with gpu._awake():
        assert str(node) in [file.path for file in psutil.Process().open_files()]
    assert gpu.busy_pct() == 0 and gpu.fingerprint()["max_clock_mhz"] is None


def test_an_apus_throttling_is_read_from_its_metrics(tmp_path):
    def table(version, size, at, layout, *values):
        content = bytearray(size)
        content[2:4] = version
        struct.pack_into(layout, content, at, *values)
        (tmp_path / "sys/class/drm/card1/device/gpu_metrics").write_bytes(content)
        return gpu.throttling()

    gpu = made_gpu(tmp_path)
    assert table((3, 0), 264, 228, "<7I", 0, 900, 0, 0, 0, 70, 0) == set()  # those are of earlier runs
    assert table((3, 0), 264, 228, "<7I", 0, 900, 0, 0, 0, 71, 0) == {"thermal slowdown"}
    assert table((3, 0), 264, 228, "<7I", 0, 950, 0, 0, 0, 71, 0) == {"power cap"}
    assert table((2, 2), 128, 120, "<Q", 1 << 4 | 1 << 33) == {"power cap", "thermal slowdown"}


def test_rocms_index_is_among_the_nodes_that_the_place_can_open(tmp_path):
    gpu = made_gpu(tmp_path, **{"drm/renderD129/dev": ""})
    nodes = {f"{node}/properties": f"drm_render_minor {minor}\n" for node, minor in enumerate([0, 128, 129])}
    write_tree(tmp_path / "sys/class/kfd/kfd/topology/nodes", nodes)
    for reachable, index in (("renderD129", "0"), ("renderD128 renderD129", "1"), ("renderD128", "1")):
        listing = f'case "$*" in *renderD*) echo {reachable};; *) exec "$@";; esac'
        place = Place(kind="prefix", prefix=("sh", "-c", listing, "sh"))
        assert run("echo $ROCR_VISIBLE_DEVICES", place=place, gpu=gpu, sampled=False).stdout == f"{index}\n"


def test_pages_that_the_driver_keeps_for_reuse_are_room(tmp_path):
    write_tree(
        tmp_path / "proc", {"meminfo": "MemTotal: 131072000 kB\nMemAvailable: 9 kB\nAnonPages: 8192000 kB\n"}
    )
    assert made_gpu(tmp_path, **sizes(vram=(112, 512), gtt=(1000, 124_000))).room_mib() == 119_400


def test_a_bundle_is_a_fixture_that_names_nobody(shared_data, tmp_path):
    gpu = real_gpu(shared_data, tmp_path / "root", "strixpoint")
    write_tree(
        tmp_path / "root/sys/class/kfd/kfd/topology/nodes/1",
        {"properties": "unique_id 8675309\nsimd_count 32\n"},
    )
    open_file(tmp_path / "root", 70, 3, client(1, 100) + "drm-client-name: secretive\n")
    logs = write_tree(
        tmp_path / "logs", {"id/run.log": "loading /home/secretive/m.gguf on halo, HF_TOKEN=secretive"}
    )
    write_bundle(tmp_path / "b.tar.gz", [], logs, "halo", tmp_path / "root")
    shutil.unpack_archive(tmp_path / "b.tar.gz", tmp_path / "sent")
    (sent,) = amdgpu.find(tmp_path / "sent")
    assert (sent.used_mib(), sent.fingerprint()) == (gpu.used_mib(), gpu.fingerprint())
    everything = "".join(path.read_text() for path in (tmp_path / "sent").rglob("*") if path.is_file())
    assert (
        "100 MiB" in everything
        and "m.gguf" in everything
        and not re.search("secretive|8675309|halo", everything)
    )
