"""Small models of several kinds that real llama.cpp builds load, and files with only metadata."""

import gguf
import numpy as np

from gpubench_ops.llama.gguf.synthetic_model import add_byte_vocabulary, write_gdn_model

WIDTH, FEED_FORWARD, VOCABULARY = 128, 256, 512
COMMON = {
    "context_length": 131072,
    "embedding_length": WIDTH,
    "feed_forward_length": FEED_FORWARD,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
FEED = {
    "attn_norm.weight": (WIDTH,),
    "ffn_norm.weight": (WIDTH,),
    "ffn_gate.weight": (FEED_FORWARD, WIDTH),
    "ffn_up.weight": (FEED_FORWARD, WIDTH),
    "ffn_down.weight": (WIDTH, FEED_FORWARD),
}
GROUPED = {
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": 64,
    "attention.value_length": 64,
}
ATTENTION = {
    "attn_q.weight": (256, WIDTH),
    "attn_k.weight": (128, WIDTH),
    "attn_v.weight": (128, WIDTH),
    "attn_output.weight": (WIDTH, 256),
}
GEMMA_NORMS = {
    "attn_q_norm.weight": (64,),
    "attn_k_norm.weight": (64,),
    "post_attention_norm.weight": (WIDTH,),
    "post_ffw_norm.weight": (WIDTH,),
}
MAMBA_KEYS = {
    "attention.head_count": 0,
    "ssm.conv_kernel": 4,
    "ssm.inner_size": 256,
    "ssm.state_size": 256,
    "ssm.time_step_rank": 8,
}
MAMBA = {
    "attn_norm.weight": (WIDTH,),
    "ssm_in.weight": (512, WIDTH),
    "ssm_conv1d.weight": (256, 4),
    "ssm_conv1d.bias": (256,),
    "ssm_x.weight": (8 + 512, 256),
    "ssm_dt.weight": (256, 8),
    "ssm_dt.bias": (256,),
    "ssm_a": (256, 256),
    "ssm_d": (256,),
    "ssm_out.weight": (WIDTH, 256),
}
LATENT_KEYS = {
    "attention.head_count": 2,
    "attention.head_count_kv": 1,
    "attention.key_length": 128 + 32,
    "attention.value_length": 128,
    "attention.key_length_mla": 64 + 32,
    "attention.value_length_mla": 64,
    "attention.q_lora_rank": 64,
    "attention.kv_lora_rank": 128,
    "rope.dimension_count": 32,
    "rope.scaling.yarn_log_multiplier": 0.1,
    "leading_dense_block_count": 3,
    "expert_feed_forward_length": 64,
    "expert_shared_count": 1,
    "expert_weights_scale": 1.0,
}
LATENT = {
    "attn_q_a_norm.weight": (64,),
    "attn_kv_a_norm.weight": (128,),
    "attn_q_a.weight": (64, WIDTH),
    "attn_q_b.weight": (2 * 96, 64),
    "attn_kv_a_mqa.weight": (160, WIDTH),
    "attn_k_b.weight": (2, 128, 64),
    "attn_v_b.weight": (2, 64, 128),
    "attn_output.weight": (WIDTH, 128),
}
KINDS = {
    "grouped": ("llama", 3, GROUPED, FEED | ATTENTION),
    "shards": ("llama", 3, GROUPED, FEED | ATTENTION),
    "window": ("gemma3", 7, GROUPED | {"attention.sliding_window": 512}, FEED | ATTENTION | GEMMA_NORMS),
    "mamba": ("mamba", 4, MAMBA_KEYS, MAMBA),
    "latent": ("deepseek2", 3, LATENT_KEYS, FEED | LATENT),
}


def write_gguf(path, architecture, keys=None, tensors=None, *, vocabulary=False, per_shard=0):
    """Returns the first file. Keys get the architecture's prefix unless they have another."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=per_shard)
    add = {
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
        bool: writer.add_bool,
    }
    for key, value in (keys or {}).items():
        add[type(value)](
            key if key.startswith(("general.", "tokenizer.")) else f"{architecture}.{key}", value
        )
    if vocabulary:
        add_byte_vocabulary(writer)
    random = np.random.default_rng(0)
    for name, shape in ({"token_embd.weight": (8, 32)} if tensors is None else tensors).items():
        writer.add_tensor(name, random.standard_normal(shape, np.float32) * 0.02)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def write_model(kind, folder):
    path = folder / f"{kind}.gguf"
    if kind == "gdn":
        write_gdn_model("tiny", path)
        return path
    architecture, layers, keys, layer = KINDS[kind]
    tensors = {"token_embd.weight": (VOCABULARY, WIDTH), "output_norm.weight": (WIDTH,)}
    tensors |= {f"blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    keys = COMMON | {"block_count": layers} | keys
    return write_gguf(path, architecture, keys, tensors, vocabulary=True, per_shard=12 * (kind == "shards"))
