"""transformers, on random weights of the same shapes. It has no 4-bit or 8-bit CPU kernels."""

import copy
import warnings
from typing import Any

import torch
import transformers

from ...runtime.bundle import Bundle
from ...runtime.sampling import Sampler
from .engine import Job, Timing, time_round
from .workload import SAMPLING


class Transformers:
    def __init__(self, job: Job) -> None:
        warnings.simplefilter("ignore", FutureWarning)  # about `past_key_values`
        torch.set_num_threads(job.threads)
        self.workload, self.sampler = job.workload, Sampler(SAMPLING)
        config = transformers.AutoConfig.for_model(**Bundle(job.bundle).manifest.source_config)
        seq2seq = config.is_encoder_decoder
        auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
        model = auto.from_config(config, dtype=torch.float32).eval()
        self.models = {"float32": model, "bfloat16": copy.deepcopy(model).to(torch.bfloat16)}

    @torch.inference_mode()
    def run(self) -> dict[str, Timing]:
        return {name: self._run(model) for name, model in self.models.items()}

    def _run(self, model: Any) -> Timing:
        """A bare loop over the model, which is quicker than its `generate`."""
        work, inputs = self.workload, dict[str, Any](use_cache=True)

        def advance(tokens: list[int]) -> None:
            if work.source:
                output = model(decoder_input_ids=torch.tensor([tokens]), **inputs)
            else:
                output = model(torch.tensor([tokens]), logits_to_keep=1, **inputs)
            inputs["past_key_values"] = output.past_key_values
            self.sampler.choose(output.logits[0, -1].float().numpy(), ())

        def prefill() -> None:
            if work.source:
                inputs["encoder_outputs"] = model.get_encoder()(torch.tensor([work.source]))
            advance(work.prompt)

        if work.earlier:
            advance(work.earlier)
        return time_round(prefill, lambda token: advance([token]), work.decoded)

    def facts(self) -> dict[str, Any]:
        return {"version": f"transformers {transformers.__version__}, torch {torch.__version__}"}
