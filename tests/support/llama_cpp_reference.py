"""What llama.cpp itself makes of a GGUF file."""

import ctypes
from contextlib import contextmanager

import llama_cpp as llama
import numpy as np
from hotcold.pipeline.bench.llama_cpp_peer import silence_log

AWKWARD_TEXTS = [
    *(
        "",
        " ",
        "  ",
        "\n",
        "\t\n \n\n  x",
        " leading",
        "trailing  ",
        "a\r\nb\r\n\r\n c",
        "a  1  2",
    ),
    "I'm sure they'LL say it's 'quoted', WE'VE said DON'T",
    "1 22 333 4444 1234567 3.14159 1,000,000 ½ ٣٤٥٦ x2y",
    "camelCaseWord HTTPServer snake_case iOS path/to/file.txt //\n/\n",
    "def f(x):\n    return {'a': [x ** 2, -1]}  # ...\n\n\n\tdone();;\n",
    "naïve cafe\u0301 Über straße Привет, мир! नमस्ते दुनिया สวัสดี مرحبا 猫が好き。한국어",
    "🦙 👩\u200d👩\u200d👧 ✅ \u00a0\u2003 — “x” $5 <tag> a+b=c ~`^|",
]


@contextmanager
def _loaded(path, vocab_only=False):
    silence_log()
    llama.llama_backend_init()
    options = llama.llama_model_default_params()
    options.vocab_only = vocab_only
    model = llama.llama_model_load_from_file(bytes(path), options)
    assert model, f"llama.cpp cannot load {path}"
    yield model
    llama.llama_model_free(model)


def tokens(path, texts):
    """With the first token if the file asks for one, and special tokens read as such."""
    with _loaded(path, vocab_only=True) as model:
        vocabulary, found = llama.llama_model_get_vocab(model), []
        for text in map(str.encode, texts):
            room = (llama.llama_token * (len(text) + 8))()
            count = llama.llama_tokenize(vocabulary, text, len(text), room, len(room), True, True)
            found.append(room[:count])
        return found


def logits(path, prompt):
    with _loaded(path) as model:
        options = llama.llama_context_default_params()
        options.n_ctx = options.n_batch = 512
        options.n_threads = options.n_threads_batch = 1
        options.type_k = options.type_v = llama.GGML_TYPE_F32
        options.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        context = llama.llama_init_from_model(model, options)
        array = (llama.llama_token * len(prompt))(*prompt)
        batch = llama.llama_batch_get_one(array, len(prompt))
        batch.logits = (ctypes.c_int8 * len(prompt))(*[1] * len(prompt))
        assert not llama.llama_decode(context, batch)
        shape = len(prompt), llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        found = np.ctypeslib.as_array(llama.llama_get_logits(context), shape).copy()
        llama.llama_free(context)
        return found


def quantize(source, target, kind):
    """`kind` is as llama-quantize names it. F32 gives back a quantised file's exact values."""
    silence_log()
    options = llama.llama_model_quantize_default_params()
    options.ftype = getattr(llama, f"LLAMA_FTYPE_{'ALL' if kind == 'F32' else 'MOSTLY'}_{kind}")
    options.allow_requantize = True
    assert not llama.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options))
    return target
