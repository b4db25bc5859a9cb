import pytest

from gpubench_ops.host.gpus.device import Identity
from gpubench_ops.llama.logs.buffers import parse_buffers
from gpubench_ops.llama.placement import find_placement
from gpubench_ops.records import Environment, Status

BANNERS = """\
ggml_vulkan: 0 = NVIDIA RTX 5060 (NVIDIA) | uma: 0 | matrix cores: NV_coopmat2
ggml_vulkan: 1 = NVIDIA RTX 4070 (NVIDIA) | uma: 0 | matrix cores: NV_coopmat2
ggml_vulkan: 2 = Intel(R) Graphics (Mesa) | uma: 1 | matrix cores: none
"""
PAIR = [Identity(f"0000:0{n}:00.0", "RTX", "nvidia") for n in (1, 2)]


def split_by_tensor(*devices):
    return (
        f"{BANNERS}prepare: creating a Meta device with {len(devices)} devices\n"
        + "".join(f"prepare: - device {at}: {device}\n" for at, device in enumerate(devices))
        + "prepare: using device Meta() (Meta()) (unknown id) - 26241 MiB free\n"
        + "load_tensors: offloaded 66/66 layers to GPU\nload_tensors: Meta() model buffer size = 800.00 MiB\n"
    )


def placed(log, gpus=PAIR, **settings):
    environment = Environment(name="e", backend="vulkan")
    return find_placement(log, environment, gpus=gpus, device=None, settings=settings)


@pytest.mark.parametrize(
    ("devices", "status"),
    [
        (["Vulkan0", "Vulkan1"], Status.OK),
        (["Vulkan0 (NVIDIA RTX 5060)", "Vulkan1 (NVIDIA RTX 4070)"], Status.OK),
        (["Vulkan0"], Status.ENVIRONMENT_ERROR),
        (["Vulkan0", "Vulkan2"], Status.ENVIRONMENT_ERROR),
        (["Vulkan0", "CUDA0"], Status.ENVIRONMENT_ERROR),
    ],
)
def test_a_split_by_tensor_is_held_to_the_gpus_behind_its_one_device(devices, status):
    assert placed(split_by_tensor(*devices), split_mode="tensor").status is status


def test_a_split_buffer_is_counted_for_each_gpu():
    assert parse_buffers(split_by_tensor("Vulkan0", "Vulkan1")) == {"model_mib": 1600}


@pytest.mark.parametrize(
    ("main", "draft", "status"), [("37/37", "0/29", Status.OK), ("5/37", "29/29", Status.CPU_FALLBACK)]
)
def test_only_the_main_models_layers_tell_of_a_fall_back(main, draft, status):
    load = "load: using device Vulkan0 (NVIDIA RTX 5060) - 1 MiB free\nload: offloaded {} layers to GPU\n"
    log = f"{load.format(main)}srv load_model: loading draft model 'd.gguf'\n{load.format(draft)}"
    assert placed(log, PAIR[:1]).status is status
