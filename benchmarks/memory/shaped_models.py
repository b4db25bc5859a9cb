"""Models with the widths of well-known ones, a few layers deep, as sparse files of zeros.

Memory depends on shapes alone. llama.cpp itself says which tensors each architecture has.
"""

import ctypes
import math
import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from gpubench_ops.llama.gguf.synthetic_model import add_byte_vocabulary

Keys = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]


def dense(vocabulary: int, width: int, feed: Any, heads: int, kv_heads: Any, size: int) -> Keys:
    return {
        "vocab_size": vocabulary,
        "embedding_length": width,
        "feed_forward_length": feed,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": size,
        "attention.value_length": size,
    }


def experts(count: int, used: int, width: int, shared: int = 0) -> Keys:
    keys = {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": width}
    both = {"expert_shared_count": 1, "expert_shared_feed_forward_length": shared}
    return keys | {"expert_gating_func": 1} | (both if shared else {})


def ssm(inner: int, state: int, rank: int, groups: int) -> Keys:
    sizes = {"inner_size": inner, "state_size": state, "time_step_rank": rank, "group_count": groups}
    return {f"ssm.{name}": size for name, size in (sizes | {"conv_kernel": 4}).items()}


def window(size: int) -> Keys:
    return {"attention.sliding_window": size}


_SECTIONS = {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
_MTP = {"block_count": 9, "nextn_predict_layers": 1}
_LATENT = {
    "attention.value_length": 512,
    "attention.key_length_mla": 192,
    "attention.value_length_mla": 128,
    "attention.q_lora_rank": 1536,
    "attention.kv_lora_rank": 512,
    "rope.dimension_count": 64,
    "leading_dense_block_count": 1,
    "expert_weights_scale": 1.0,
}
_GEMMA4 = {
    "attention.key_length_swa": 256,
    "attention.value_length_swa": 256,
    "rope.dimension_count_swa": 256,
    "attention.sliding_window_pattern": [True, True, True, False],
    "attention.shared_kv_layers": 0,
}
# These guided the estimate.
GUIDING = {
    "llama": dense(128256, 4096, 14336, 32, 8, 128),
    "gemma3": dense(262208, 3840, 15360, 16, 8, 256) | window(1024),
    "gpt-oss": dense(201088, 2880, 2880, 64, 8, 64) | experts(16, 4, 2880) | window(128),
    "qwen35": dense(248320, 2560, 9216, 16, 4, 256) | ssm(4096, 128, 32, 16) | _SECTIONS | _MTP,
    "qwen35moe": dense(248320, 2048, 512, 16, 2, 256)
    | (ssm(4096, 128, 32, 16) | experts(128, 8, 512, 512) | _SECTIONS | _MTP),
    "deepseek2": dense(129280, 7168, 18432, 128, 1, 576)
    | experts(16, 8, 2048, 2048)
    | _LATENT
    | {"block_count": 4},
    "granitehybrid": dense(100352, 2048, 8192, 32, [0, 0, 0, 8] * 2, 64) | ssm(4096, 128, 64, 1),
    "lfm2": dense(65536, 2048, 8192, 32, [0, 0, 8, 0] * 2, 64) | {"shortconv.l_cache": 3},
    "kimi-linear": dense(163840, 2304, 9216, 32, [0, 0, 0, 1] * 2, 576)
    | (experts(32, 8, 1024, 1024) | _LATENT | {"kda.head_dim": 128, "ssm.conv_kernel": 4}),
}
HELD_OUT = {
    "qwen3": dense(151936, 1024, 3072, 16, 8, 128),
    "qwen2": dense(152064, 3584, 18944, 28, 4, 128),
    "qwen3moe": dense(151936, 2048, 6144, 32, 4, 128) | experts(64, 8, 768),
    "qwen3next": dense(151936, 2048, 5120, 16, 2, 256) | ssm(4096, 128, 32, 16) | experts(128, 10, 512, 512),
    "mistral3": dense(131072, 5120, 32768, 32, 8, 128),
    "phi3": dense(100352, 5120, 17920, 40, 10, 128),
    "olmo2": dense(100352, 4096, 11008, 32, 32, 128),
    "cohere2": dense(256000, 4096, 14336, 32, 8, 128) | window(4096) | {"logit_scale": 0.25},
    "gemma4": dense(262144, 5376, 21504, 32, [16, 16, 16, 4], 512)
    | (window(1024) | _GEMMA4 | {"embedding_length_per_layer_input": 0, "block_count": 4}),
    "glm4moe": dense(151552, 4096, 10944, 96, 8, 128)
    | (experts(16, 8, 1408, 1408) | _MTP | {"leading_dense_block_count": 1, "rope.dimension_count": 64}),
    "minimax-m2": dense(200064, 3072, 1536, 48, 8, 128) | experts(32, 8, 1536),
    "nemotron_h": dense(131072, 4480, [0, 15680] * 4, 40, [0, 0, 8, 0] * 2, 128) | ssm(10240, 128, 128, 8),
    "mamba2": dense(32768, 4096, 0, 0, 0, 0) | ssm(8192, 128, 128, 8),
}
_COMMON = {
    "block_count": 8,
    "context_length": 262144,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.layer_norm_epsilon": 1e-5,
}
# Asked for every tensor that a model may have, llama.cpp also names those that few files hold.
_RARE = re.compile(
    r"\.(input_)?scale$|gate_up_exps|rope_factors|embed_tokens|shared_head_head|^cls|^dense_|(^output|attn_[qkv])\.bias"
)


class _ModelParams(ctypes.Structure):
    """llama_model_params, which is only passed on."""

    _fields_ = (("before", ctypes.c_byte * 77), ("load_mtp", ctypes.c_bool), ("after", ctypes.c_byte * 2))


class _GgufParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


def _tensors_wanted(library: Path, header: Path) -> Shapes:
    llama, shapes = ctypes.CDLL(str(library)), Shapes()
    llama.gguf_init_from_file.restype = llama.llama_model_init_from_user.restype = ctypes.c_void_p
    llama.llama_model_default_params.restype, llama.ggml_get_name.restype = _ModelParams, ctypes.c_char_p

    def note(address: int, _: int) -> None:
        tensor = ctypes.c_void_p(address)
        sizes = (ctypes.c_int64 * 4).from_address(address + 16)  # after the type and the buffer
        shapes[llama.ggml_get_name(tensor).decode()] = tuple(sizes[: llama.ggml_n_dims(tensor)])[::-1]

    params = llama.llama_model_default_params()
    params.load_mtp = True
    metadata = ctypes.c_void_p(llama.gguf_init_from_file(bytes(header), _GgufParams(True, None)))
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(note)
    if not (model := llama.llama_model_init_from_user(metadata, callback, None, params)):
        raise SystemExit(f"llama.cpp refuses {header}")
    llama.llama_model_free(ctypes.c_void_p(model))
    for name, (count, rows, width) in [item for item in shapes.items() if "gate_up_exps.weight" in item[0]]:
        shapes |= {name.replace("gate_up", half): (count, rows // 2, width) for half in ("gate", "up")}
    return {name: shape for name, shape in shapes.items() if not _RARE.search(name)}


def _write(path: Path, architecture: str, keys: Keys, shapes: Shapes, *, vocabulary: bool) -> None:
    writer, size = gguf.GGUFWriter(path, architecture), 0
    add: dict[type, Any] = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    add |= {str: writer.add_string, bool: writer.add_bool}
    for key, value in keys.items():
        add[type(value)](f"{architecture}.{key}", value)
    if vocabulary:
        add_byte_vocabulary(writer, keys["vocab_size"])
    else:
        writer.add_tokenizer_model("none")
    for name, shape in shapes.items():
        is_matrix = (
            len(shape) > 1
            and shape[-1] % 32 == 0
            and not re.search(r"bias|norm|conv|ssm_[ad]$|^v\.p|^mm\.i", name)
        )
        kind = gguf.GGMLQuantizationType["Q8_0" if is_matrix else "F32"]
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        tensor_bytes = math.prod(shape) // block * block_bytes
        writer.add_tensor_info(name, shape, np.dtype(np.float32), tensor_bytes, kind)
        size += writer.ggml_pad(tensor_bytes, 32)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(writer.ggml_pad(path.stat().st_size, 32) + size)


def write_model(library: Path, path: Path, architecture: str, keys: Keys) -> None:
    """`library` is a CPU build's libllama.so."""
    _write(path, architecture, _COMMON | keys, {}, vocabulary=False)
    _write(path, architecture, _COMMON | keys, _tensors_wanted(library, path), vocabulary=True)


def write_projector(path: Path, kind: str, text_width: int) -> None:
    """The vision encoder of Gemma 3 (`gemma3`) or Qwen3.5 (`qwen3vl_merger`), four layers deep."""
    width, feed, is_gemma = 1152, 4304, kind == "gemma3"
    image, patch = (896, 14) if is_gemma else (768, 16)
    vision = {"image_size": image, "patch_size": patch, "embedding_length": width, "block_count": 4}
    vision |= {"feed_forward_length": feed, "projection_dim": text_width, "attention.head_count": 16}
    keys: Keys = {f"vision.{name}": size for name, size in vision.items()}
    keys |= {"vision.image_mean": [0.5] * 3, "vision.image_std": [0.5] * 3, "projector_type": kind}
    keys |= {"vision.attention.layer_norm_epsilon": 1e-6, "has_vision_encoder": True, "use_gelu": True}
    layer: Shapes = {"ln1": (width,), "ln2": (width,), "attn_out": (width, width)}
    layer |= {"ffn_up": (feed, width), "ffn_down": (width, feed)}
    layer |= {f"attn_{x}": (width, width) for x in "qkv"} if is_gemma else {"attn_qkv": (3 * width, width)}
    biased = {f"v.blk.{at}.{name}": shape for at in range(4) for name, shape in layer.items()}
    biased |= {"v.patch_embd": (width, 3, patch, patch), "v.post_ln": (width,)}
    shapes: Shapes = {"v.position_embd.weight": ((image // patch) ** 2, width)}
    if is_gemma:
        shapes |= {"mm.input_projection.weight": (width, text_width), "mm.soft_emb_norm.weight": (width,)}
    else:
        biased |= {"mm.0": (4 * width, 4 * width), "mm.2": (text_width, 4 * width)}
        shapes["v.patch_embd.weight.1"] = biased["v.patch_embd"]
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    _write(path, "clip", keys, shapes, vocabulary=False)
