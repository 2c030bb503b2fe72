"""The parameters that OpenAI's and llama.cpp's generating routes share."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from ..generate.generation import Job
from ..generate.runner import Runner
from ..generate.sampling import BANNED, Sampling
from .request import Prompt, Request, Schema
from .wire import Refusal, convert, fields_of

_MOST_STOPS, _LONGEST_STOP = 64, 256
_MOST_BIASES = 10_000

Count = Annotated[int, Meta(ge=0)]
Limit = Annotated[int, Meta(ge=-2)]  # below 0 is none
Likeliest = Annotated[int, Meta(ge=0, le=20)]

# What other servers take, and what would change the answer. Each has the values that do not.
# Any other unknown field is passed over, since clients send many that mean nothing here.
_UNSUPPORTED: dict[str, Sequence[Any]] = {
    **dict.fromkeys(("tools", "functions", "lora", "image_data", "grammar_triggers"), ([],)),
    **dict.fromkeys(("stop_token_ids", "bad_words", "allowed_token_ids", "documents"), ([],)),
    **dict.fromkeys(("suffix", "system_prompt", "chat_template", "negative_prompt"), ("",)),
    **dict.fromkeys(("input_prefix", "input_suffix", "grammar_string"), ("",)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z", "tfs", "length_penalty", "best_of"), (1,)),
    **dict.fromkeys(("mirostat", "mirostat_mode", "dynatemp_range", "dry_multiplier"), (0,)),
    **dict.fromkeys(("xtc_probability", "top_a", "min_tokens", "n_indent"), (0,)),
    **dict.fromkeys(("no_repeat_ngram_size", "smoothing_factor"), (0,)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms", "adaptive_target"), (0, -1)),
    **dict.fromkeys(("num_beams", "guidance_scale", "min_keep"), (0, 1)),
    **dict.fromkeys(("use_beam_search", "grammar_lazy", "post_sampling_probs"), (False,)),
    **dict.fromkeys(("continue_final_message", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("penalize_nl", "add_generation_prompt", "skip_special_tokens"), (True,)),
    **dict.fromkeys(("audio", "web_search_options", "reasoning", "samplers"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("structured_outputs", "truncate_prompt_tokens", "prompt_logprobs"), ()),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha"), (0,)),
    **dict.fromkeys(("max_new_tokens", "stopping_strings", "penalty_prompt"), ()),
    **dict.fromkeys(("add_special_tokens", "add_bos_token", "do_sample"), (True,)),
    **dict.fromkeys(("prompt_embeds", "structural_tag", "logits_processors"), ([],)),
    **dict.fromkeys(("thinking_budget_tokens", "thinking_token_budget"), (-1,)),
    "n_cmpl": (1,),
    "ban_eos_token": (False,),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
}


class _NamedSchema(Struct):
    schema: Schema | None = None
    type: Any = None  # these two belong inside `schema`
    properties: Any = None

    def inner(self) -> Schema | None:
        misplaced = self.type is not None or self.properties is not None
        return self.schema if self.schema is not None or misplaced else True


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    schema: Schema | None = None  # where llama.cpp's clients put it


class _StreamOptions(Struct):
    include_usage: bool | None = None


class Parameters(Struct, kw_only=True):
    """With OpenAI's defaults."""

    unsupported: ClassVar[Mapping[str, Sequence[Any]]] = {}  # on this route only

    n: Annotated[int, Meta(ge=1, le=16)] = 1
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    stop: str | list[str] = []
    max_tokens: Limit = -1
    max_completion_tokens: Count | None = None
    n_predict: Limit | None = None

    temperature: float = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = -1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_penalty: float = 1.0
    repetition_penalty: float | None = None  # vLLM's, which covers the whole context
    repeat_last_n: Annotated[int, Meta(ge=-1)] = 64
    logit_bias: dict[int, float] | list[tuple[int, float | bool]] = []
    ignore_eos: bool = False

    response_format: _ResponseFormat | None = None
    json_schema: Schema | None = None
    grammar: str = ""

    @classmethod
    def parse(cls, body: bytearray, runner: Runner) -> Request:
        return cls.from_fields(fields_of(body), runner)

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any], runner: Runner) -> Request:
        """The model's sampling settings come before the route's defaults."""
        fields = {name: value for name, value in fields.items() if value is not None}
        others = {k: v for k, v in _UNSUPPORTED.items() if k not in cls.__struct_fields__}
        for name, harmless in {**others, **cls.unsupported}.items():
            if name in fields and fields[name] not in harmless:
                message = (
                    f"{name} is not supported here, and would change the answer. Leave it out."
                )
                raise Refusal(message, param=name, code="unsupported_parameter")
        return convert({**runner.bundle.manifest.sampling, **fields}, cls).request(runner)

    def request(self, runner: Runner) -> Request:
        raise NotImplementedError

    def _request(self, prompts: Sequence[Prompt], job: Job, echo: bool = False) -> Request:
        usage = self.stream and bool(self.stream_options.include_usage)
        grammar = self.grammar or None
        return Request(prompts, job, self.n, grammar, self._schema(), echo, self.stream, usage)

    def _job(self, runner: Runner, **settings: Any) -> Job:
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        if len(stop) > _MOST_STOPS or any(len(string) > _LONGEST_STOP for string in stop):
            limit = f"{_MOST_STOPS} stop strings of {_LONGEST_STOP} characters"
            raise Refusal(f"There can be at most {limit}. Send less.", param="stop")
        limits = (self.max_completion_tokens, self.n_predict, self.max_tokens)
        most = next(limit for limit in limits if limit is not None)
        most = most if most >= 0 else runner.context + 1
        sampling = runner.check_sampling(self._sampling(runner))
        return Job(prompt=[], max_tokens=most, sampling=sampling, stop=stop, **settings)

    def _schema(self) -> Schema | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return self.json_schema
        given = [self.json_schema, wanted.schema, wanted.json_schema and wanted.json_schema.inner()]
        schemas = [schema for schema in given if isinstance(schema, dict | bool)]
        if len(schemas) > 1 or (not schemas and wanted.type == "json_schema"):
            message = "Give exactly one schema, in response_format.json_schema.schema."
            raise Refusal(message, param="response_format")
        return schemas[0] if schemas else {"type": "object"}

    def _sampling(self, runner: Runner) -> Sampling:
        if len(self.logit_bias) > _MOST_BIASES:
            message = f"logit_bias has more than {_MOST_BIASES:,} tokens. Use a grammar instead."
            raise Refusal(message, param="logit_bias")
        given = dict(self.logit_bias).items()
        bias = {token: BANNED if value is False else float(value) for token, value in given}
        if self.ignore_eos:
            bias |= dict.fromkeys(runner.tokenizer.settings.end_tokens, BANNED)
        whole, recent = self.repetition_penalty, self.repeat_last_n
        return Sampling(
            logit_bias=bias,
            repeat_penalty=self.repeat_penalty if whole is None else whole,
            repeat_last_n=recent if whole is None and recent >= 0 else runner.context,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            temperature=self.temperature,
            top_k=max(self.top_k, 0),
            top_p=self.top_p,
            min_p=self.min_p,
            seed=None if self.seed == -1 else self.seed % 2**64,
        )
