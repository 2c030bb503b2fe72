"""OLMo 2, and OLMo 3, which is the same architecture with windows."""

from ...families.windows import FULL, SLIDING
from ..translation import Settings, Translation
from .common import dense_ffn, like_llama, windows

_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def olmo2(model: Translation) -> Settings:
    config = like_llama(model, "olmo2") | dense_ffn(model, _NORMS)
    if not model.get("attention.sliding_window", 0):
        model.ignore("attention.sliding_window_pattern")
        return config
    scaled = config["rope_parameters"]
    theta = model.get("rope.freq_base_swa", scaled["rope_theta"])
    ropes = {FULL: scaled, SLIDING: {"rope_type": "default", "rope_theta": theta}}
    return config | windows(model, period=4) | {"model_type": "olmo3", "rope_parameters": ropes}


ARCHITECTURES = {"olmo2": olmo2}
