"""Default shapes. The sizes are those of the verifiers' published configs."""

import pytest

from draftcache.train.drafters.config import shape_like

NAMES = ("num_attention_heads", "num_key_value_heads", "head_dim")
LATENT = {"kv_lora_rank": 512}
UNSUITED = {
    "DeepSeek-V3": (7168, (128, 128, None), LATENT),
    "Kimi K2": (7168, (64, 64, None), LATENT),
    "GLM-4.7-Flash": (2048, (20, 20, None), LATENT),
    "latent, with a head_dim that is its rotated part": (2048, (16, 8, 64), LATENT),
    "DeepSeek-V4": (4096, (64, 1, 512), {}),
    "Qwen3.5-27B": (5120, (24, 4, 256), {}),
    "GLM-4.5": (5120, (96, 8, 128), {}),
    "Gemma 2 9B": (3584, (16, 8, 256), {}),
    "Gemma 3 1B": (1152, (4, 1, 256), {}),
}


def shape(hidden, sizes, more=None):
    found = shape_like(dict(zip(NAMES, sizes, strict=True)) | (more or {}), hidden)
    return tuple(found[name] for name in NAMES)


@pytest.mark.parametrize("name", UNSUITED)
def test_it_suits_fused_kernels_and_eight_gpus(name):
    hidden = UNSUITED[name][0]
    heads, key_value_heads, head_dim = shape(*UNSUITED[name])
    assert (key_value_heads, head_dim, heads % 8, hidden % heads) == (8, 128, 0, 0)
    assert 0.8 <= heads * head_dim / hidden <= 1.25


@pytest.mark.parametrize(
    ("hidden", "sizes"),
    [(4096, (32, 8, 128)), (3584, (28, 4, 128)), (2880, (64, 8, 64)), (576, (9, 3, 64))],
)
def test_a_verifiers_own_shape_is_kept_where_it_suits(hidden, sizes):
    assert shape(hidden, sizes) == sizes


def test_what_a_config_leaves_out_is_its_classs_default():
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34}
    text["rope_scaling"] = {"factor": 8.0, "rope_type": "linear"}
    found = shape_like({"model_type": "gemma3", "text_config": text}, 2560)
    assert found["max_position_embeddings"] == 131_072
    assert found["rope_parameters"]["rope_theta"] == 1_000_000
    assert (found["head_dim"], found["num_key_value_heads"]) == (128, 8)
