"""transformers, on random weights of the same shapes. It has no 4-bit or 8-bit CPU kernels."""

import copy
import warnings
from contextlib import suppress
from typing import Any

import torch
import transformers

from ...runtime.bundle.reader import Bundle
from ...runtime.generate.sampling import Sampler
from ...runtime.model.spec import ModelSpec
from ...runtime.system.errors import HotcoldError
from ..sources.families import describe
from .engine import Job, Timing, time_round
from .peer_bytes import float_bytes
from .workload import SAMPLING


def _activations(spec: ModelSpec) -> set[str]:
    return {ffn.activation for ffn in spec.ffns}


def _stock_config(bundle: Bundle) -> Any:
    settings, activations = bundle.manifest.source_config, _activations(bundle.spec)
    settings = {name: value for name, value in settings.items() if name != "time_step_limit"}
    known = settings["model_type"] in transformers.CONFIG_MAPPING
    if known and not activations & {"fatrelu", "drelu"}:
        with suppress(HotcoldError):  # --activation replaced one that hotcold does not know
            if _activations(describe(settings).spec) == activations:
                return transformers.AutoConfig.for_model(**settings)
    activation = " and ".join(sorted(activations))
    raise HotcoldError(
        f"transformers cannot build a {settings['model_type']} model with {activation} from this "
        "model's config. Leave out --peer transformers."
    )


class Transformers:
    def __init__(self, job: Job) -> None:
        warnings.simplefilter("ignore", FutureWarning)  # about `past_key_values`
        torch.set_num_threads(job.threads)
        self.workload, self.sampler = job.workload, Sampler(SAMPLING)
        bundle = Bundle(job.bundle)
        self.spec, config = bundle.spec, _stock_config(bundle)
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
        return {
            "version": f"transformers {transformers.__version__}, torch {torch.__version__}",
            "bytes_by_setting": {
                name: float_bytes(self.spec, self.workload, model.dtype.itemsize)
                for name, model in self.models.items()
            },
        }
