import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.host.gpus import amdgpu
from gpubench_ops.host.gpus.device import Unreadable, if_readable
from gpubench_ops.host.gpus.drm_clients import parse_fdinfo
from tests.llama.tiny_source import write_tree

ADDRESS = "0000:c1:00.0"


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
        ("rx580", "0000:09:00.0", 600, 12052, 41.045, 44, 798.08),
        ("r7-240", "0000:01:00.0", 584, 5929, None, 52, 400),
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
