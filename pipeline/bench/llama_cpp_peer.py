"""llama.cpp, through llama-cpp-python's thin bindings, with and without flash attention."""

import ctypes
import re
from collections.abc import Iterator
from typing import Any

import llama_cpp as llama
import numpy as np

from ...data.traces import Sample
from ...runtime.bundle.reader import Bundle
from ...runtime.jit.target import FEATURES, X86
from ...runtime.system.errors import HotcoldError
from .engine import Job, Timing, time_round
from .gguf_contents import read_contents
from .offloading import layers_that_fit
from .peer_bytes import gguf_bytes
from .workload import SAMPLING

_SETTINGS = {
    "flash attention on": llama.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    "flash attention off": llama.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}
_X86_FEATURES = {
    "avx": "AVX",
    "avx2": "AVX2",
    "fma": "FMA",
    "f16c": "F16C",
    "avx512f": "AVX512",
    "avx512vnni": "AVX512_VNNI",
}
_ARM_FEATURES = {"neon": "NEON", "dotprod": "DOTPROD"}
_silence = llama.llama_log_callback(lambda *_: None)


def silence_log() -> None:
    llama.llama_log_set(_silence, ctypes.c_void_p(0))


def checked_features() -> list[str]:
    built = re.findall(r"(\w+) = 1", llama.llama_print_system_info().decode())
    names = _X86_FEATURES if X86 else _ARM_FEATURES
    if missing := [name for ours, name in names.items() if ours in FEATURES and name not in built]:
        raise HotcoldError(
            f"This llama.cpp was built without {', '.join(missing)}, so it is no fair peer. Build "
            "it here: pip install --force-reinstall --no-cache-dir --no-binary llama-cpp-python "
            "llama-cpp-python"
        )
    return built


class LlamaCpp:
    def __init__(self, job: Job) -> None:
        assert job.peer_file
        self.job, self.workload, self.file = job, job.workload, read_contents(job.peer_file)
        silence_log()
        if job.vram_bytes and not llama.llama_supports_gpu_offload():
            raise HotcoldError(
                "This llama.cpp was built without CUDA, so it is no fair peer on a GPU. Give "
                "--device cpu, or build it again with CMAKE_ARGS=-DGGML_CUDA=on."
            )
        llama.llama_backend_init()
        options = llama.llama_model_default_params()
        options.n_gpu_layers = layers_that_fit(job, self.file)
        self.model = llama.llama_model_load_from_file(str(job.peer_file).encode(), options)
        if not self.model:
            raise HotcoldError(
                f"llama.cpp cannot load {job.peer_file}. If it is in bench's cache, delete it. If "
                "its format is a fork's own, race it with that fork's --llama-bench."
            )
        self.contexts = {name: self._context(job, flash) for name, flash in _SETTINGS.items()}
        self.sampler = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        for stage in (
            llama.llama_sampler_init_top_k(SAMPLING.top_k),
            llama.llama_sampler_init_top_p(SAMPLING.top_p, 1),
            llama.llama_sampler_init_min_p(SAMPLING.min_p, 1),
            llama.llama_sampler_init_temp(SAMPLING.temperature),
            llama.llama_sampler_init_dist(0),
        ):
            llama.llama_sampler_chain_add(self.sampler, stage)

    def _context(self, job: Job, flash_attention: int) -> Any:
        options = llama.llama_context_default_params()
        options.n_ctx = options.n_batch = max(512, job.workload.context)
        options.n_threads = options.n_threads_batch = job.threads
        options.flash_attn_type = flash_attention
        if job.workload.source:  # an encoder takes its input in one piece
            options.n_ubatch = options.n_batch
        if not (context := llama.llama_init_from_model(self.model, options)):
            raise HotcoldError(f"llama.cpp cannot run {job.peer_file}. Try a shorter context.")
        if job.workload.earlier:
            self.decode(context, job.workload.earlier)
        return context

    def decode(self, context: Any, tokens: list[int], outputs: list[bool] | None = None) -> None:
        self._feed(llama.llama_decode, context, tokens, outputs)

    def encode(self, context: Any, source: list[int]) -> None:
        if source:
            self._feed(llama.llama_encode, context, source, None)

    def _feed(self, run: Any, context: Any, tokens: list[int], outputs: list[bool] | None) -> None:
        known = (token % self.file.vocabulary for token in tokens)  # --gguf may have fewer
        array = (llama.llama_token * len(tokens))(*known)
        batch = llama.llama_batch_get_one(array, len(tokens))
        if outputs:
            batch.logits = (ctypes.c_int8 * len(tokens))(*outputs)
        if status := run(context, batch):
            raise HotcoldError(f"llama.cpp failed with status {status}. Try a shorter context.")

    def run(self) -> dict[str, Timing]:
        return {name: self._run(context) for name, context in self.contexts.items()}

    def _run(self, context: Any) -> Timing:
        def advance(tokens: list[int]) -> None:
            self.decode(context, tokens)
            llama.llama_sampler_sample(self.sampler, context, -1)

        def prefill() -> None:
            self.encode(context, work.source)
            advance(work.prompt)

        work = self.workload
        memory = llama.llama_get_memory(context)
        if not llama.llama_memory_seq_rm(memory, 0, len(work.earlier), -1):  # a recurrent state
            llama.llama_memory_clear(memory, True)
            self.decode(context, work.earlier)
        return time_round(prefill, lambda token: advance([token]), work.decoded)

    def score(self, samples: list[Sample]) -> Iterator[tuple[int, int, np.ndarray]]:
        """A window goes through in one batch, as in llama.cpp's own perplexity tool."""
        context = self.contexts["flash attention off"]
        vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))
        for index, sample in enumerate(samples):
            llama.llama_memory_clear(llama.llama_get_memory(context), True)
            self.encode(context, sample.source)
            count, positions = len(sample.inputs), range(sample.prompt, len(sample.inputs))
            self.decode(context, sample.inputs, [place in positions for place in range(count)])
            for row, position in enumerate(positions):
                logits = llama.llama_get_logits_ith(context, position)
                yield index, row, np.ctypeslib.as_array(logits, (vocabulary,))

    def facts(self) -> dict[str, Any]:
        return {
            "version": f"llama-cpp-python {llama.__version__}",
            "features": checked_features(),
            "weight_bytes": llama.llama_model_size(self.model),
            "bytes_per_token": gguf_bytes(self.file, Bundle(self.job.bundle).spec, self.workload),
        }
