"""Tiny random checkpoints, with norms and biases that matter."""

from functools import cache

import tokenizers
import torch
import transformers
from hotcold.data.builtin import builtin_documents

SENTENCE = "The naïve cat sat,  twice.\nÜber 12 °C 猫"
VOCABULARY = 333
TEXT = "\n".join(document for document in builtin_documents() if isinstance(document, str))
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)

_SHARED = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": 1}
CAUSAL = _SHARED | {
    "bos_token_id": 2,
    "hidden_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
LLAMA = CAUSAL | {"intermediate_size": 330, "num_key_value_heads": 2}
_T5 = _SHARED | {
    "d_model": 72,
    "d_kv": 12,
    "d_ff": 330,
    "num_layers": 3,
    "num_decoder_layers": 2,
    "num_heads": 4,
    "decoder_start_token_id": 0,
    "relative_attention_max_distance": 40,
    "task_specific_params": {"translation": {"prefix": "translate: "}},
}
CONFIGS = {
    "llama-silu": lambda: transformers.LlamaConfig(**LLAMA, tie_word_embeddings=True, head_dim=32),
    "llama-relu": lambda: transformers.LlamaConfig(
        **LLAMA, hidden_act="relu", attention_bias=True, mlp_bias=True, rope_theta=500.0
    ),
    "opt": lambda: transformers.OPTConfig(**CAUSAL, ffn_dim=330, word_embed_proj_dim=72),
    "t5": lambda: transformers.T5Config(**_T5),
    "t5-gated": lambda: transformers.T5Config(
        **_T5, feed_forward_proj="gated-gelu", tie_word_embeddings=False
    ),
}


def make_model(name):
    return random_model(CONFIGS[name]())


def random_model(config):
    torch.manual_seed(0)
    seq2seq = config.is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    model = auto.from_config(config).eval().requires_grad_(False)
    for key, tensor in model.named_parameters():
        if key.endswith(("fc1.weight", "gate_proj.weight")):  # low rank, so predictors can pay
            rows, width = tensor.shape
            tensor.copy_(torch.randn(rows, 12) @ torch.randn(12, width) / (12 * width) ** 0.5)
        elif tensor.ndim == 3:  # experts, whose gates likewise share a few directions
            tensor.normal_(0, tensor.shape[2] ** -0.5)
            if key.endswith("gate_up_proj"):
                gates = tensor.chunk(2, 1)[0]
                *rows, width = gates.shape
                gates.copy_(torch.randn(*rows, 12) @ torch.randn(12, width) / (12 * width) ** 0.5)
        elif key.endswith(("fc1.bias", "gate_proj.bias")):  # and few fire, some much more often
            tensor.uniform_(-2.2, -0.8)
        elif tensor.ndim == 2:
            tensor.normal_(0, tensor.shape[1] ** -0.5 / (2 if key.endswith(".q.weight") else 1))
        else:
            tensor.normal_(float(key.endswith("weight")), 0.2)
    return model


@cache
def _trained_tokenizer():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<pad>", "</s>", "<s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer.to_str()


def make_tokenizer(name):
    tokenizer = tokenizers.Tokenizer.from_str(_trained_tokenizer())
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A </s>" if name.startswith("t5") else "<s> $A",
        special_tokens=[("</s>", 1), ("<s>", 2)],
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        eos_token="</s>",
        bos_token="<s>",
        chat_template=TEMPLATE if name.startswith("llama") else None,
    )


def save_checkpoint(name, folder, **options):
    make_model(name).save_pretrained(folder, **options)
    make_tokenizer(name).save_pretrained(folder)
    return folder


def reference_logits(model, tokens, source=()):
    inputs = {"input_ids": torch.tensor([list(source) or tokens])}
    if source:
        inputs["decoder_input_ids"] = torch.tensor([tokens])
    with torch.no_grad():
        return model(**inputs).logits[0].numpy()
