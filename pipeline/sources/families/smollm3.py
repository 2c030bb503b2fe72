"""SmolLM3: Llama, with no positions in some layers."""

from .family import Config, Description
from .llama import like_llama, optional_biases
from .windows import FULL, SLIDING, layer_windows


def smollm3(config: Config) -> Description:
    config.assume(rope_theta=2e6, tie_word_embeddings=True, num_key_value_heads=4)
    config.ignore("max_window_layers")
    model = like_llama(config, default_context=32_768, **optional_biases(config))
    period, rope = config.get("no_rope_layer_interval", 4), model.spec.attentions[0].rotary
    usual = [(index + 1) % period for index in range(config.layers())]
    rotates = config.get("no_rope_layers", usual)  # despite its name, 1 is for RoPE
    slides = config.get("use_sliding_window", False)
    windows = layer_windows(config, [SLIDING if slides and not r else FULL for r in rotates], 0)
    return model.changed("attention", rotary=[rope if r else None for r in rotates], window=windows)


FAMILIES = {"smollm3": smollm3}
