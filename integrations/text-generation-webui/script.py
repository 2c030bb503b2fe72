"""Makes a running `hotcold serve` the model of text-generation-webui. See docs/serving.md."""

import json
import math
import os
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterable, Iterator
from http.client import HTTPResponse
from typing import Any

from modules import shared

Json = dict[str, Any]

# The web UI's settings.yaml changes these, as hotcold-url and hotcold-model.
params = {"url": "http://127.0.0.1:8080", "model": ""}

_SAME_NAME = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")
# Sent so that the server refuses by name any that is switched on, since it has none of them.
_REFUSED = (
    *("typical_p", "tfs", "top_a", "top_n_sigma", "epsilon_cutoff", "eta_cutoff", "mirostat_mode"),
    *("dry_multiplier", "xtc_probability", "smoothing_factor", "no_repeat_ngram_size"),
    *("adaptive_target", "penalty_alpha", "guidance_scale"),
)


class LlamaServer:
    """The web UI picks its way of calling a model by the class's name. This way needs no torch."""

    def __init__(self, url: str, model: str) -> None:
        self._url, self._model = url.rstrip("/"), model
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self.props = self._ask("/props?" + urllib.parse.urlencode({"model": model}))
        self._model = self.props["model_alias"]  # or another client's choice would become ours
        self.n_ctx = self.props["default_generation_settings"]["n_ctx"]
        self.bos_token = self.props.get("bos_token") or ""
        self.eos_token = self.props.get("eos_token") or ""
        self.last_prompt_token_count = 0

    def encode(self, text: str, add_bos_token: bool = False) -> list[int]:
        written = self.bos_token and text.startswith(self.bos_token)
        body = {"content": text, "add_special": add_bos_token and not written}
        return self._ask("/tokenize", body)["tokens"]

    def decode(self, tokens: Iterable[int], **_: Any) -> str:
        return self._ask("/detokenize", {"tokens": list(map(int, tokens))})["content"]

    def generate_with_streaming(self, prompt: str, state: Json) -> Iterator[str]:
        """The text so far. Leaving it hangs up, which stops the server's work."""
        body = self._prompt(prompt, state) | _sampling(state) | {"stream": True}
        text, tokens = "", list[int]()
        with self._open("/completion", body) as lines:
            for line in lines:  # a long prompt's keep-alives let Stop be seen too
                event = state.get("stop_event")
                if shared.stop_everything or (event and event.is_set()):
                    return
                if not line.startswith(b"data: "):
                    continue
                piece = json.loads(line.removeprefix(b"data: "))
                if "error" in piece:
                    raise RuntimeError(f"hotcold: {piece['error']['message']}")
                tokens += piece["tokens"]
                if state["skip_special_tokens"]:
                    text += piece["content"]
                else:  # as it is for gpt-oss, whose channels the web UI reads
                    text = self.decode(tokens).removesuffix(self.eos_token).rstrip("\ufffd")
                yield text

    def generate(self, prompt: str, state: Json) -> str:
        return ["", *self.generate_with_streaming(prompt, state)][-1]

    def get_logits(self, prompt: str, state: Json, n_probs: int, use_samplers: bool) -> list[Json]:
        """For the Logits tab: the model's own, whatever the samplers."""
        body = self._prompt(prompt, state) | {"n_predict": 1, "n_probs": min(n_probs, 20)}
        likeliest = self._ask("/completion", body)["completion_probabilities"][0]["top_logprobs"]
        return [one | {"prob": math.exp(one["logprob"])} for one in likeliest]

    def stop(self) -> None:
        """The web UI is unloading it. The server is not ours to stop."""

    def _prompt(self, text: str, state: Json) -> Json:
        """One that is too long loses its beginning, as it does with the web UI's own loaders."""
        context = min(state["truncation_length"], self.n_ctx)
        for_reply = min(state["max_new_tokens"], context // 2)
        tokens = self.encode(text, state["add_bos_token"])[-(context - for_reply) :]
        self.last_prompt_token_count = len(tokens)
        room = context - len(tokens)
        most = room if state["auto_max_new_tokens"] else min(room, state["max_new_tokens"])
        return {"prompt": tokens, "n_predict": most}

    def _ask(self, path: str, body: Json | None = None) -> Json:
        with self._open(path, body) as response:
            return json.load(response)

    def _open(self, path: str, body: Json | None) -> HTTPResponse:
        content = body and json.dumps(body | {"model": self._model}).encode()
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("HOTCOLD_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        try:
            return self._opener.open(
                urllib.request.Request(self._url + path, content or None, headers)
            )
        except urllib.error.HTTPError as error:
            with error:
                ours = error.headers.get_content_type() == "application/json"
                cause = json.load(error)["error"]["message"] if ours else str(error)
        except OSError as error:
            cause = f"Nothing answers at {self._url} ({error}). Start `hotcold serve` first."
        raise RuntimeError(f"hotcold: {cause}")


def _sampling(state: Json) -> Json:
    bans = [int(token) for token in state["custom_token_bans"].split(",") if token.strip()]
    biases = [[int(token), bias] for token, bias in (state.get("logit_bias") or {}).items()]
    spread = state["dynatemp_high"] - state["dynatemp_low"]
    return {
        **{name: state[name] for name in _SAME_NAME + _REFUSED if name in state},
        **({} if state["do_sample"] else {"temperature": 0}),
        "dynatemp_range": spread / 2 if state["dynamic_temperature"] else 0,
        "repeat_penalty": state["repetition_penalty"],
        "repeat_last_n": int(state["repetition_penalty_range"]) or -1,  # its 0 is all of them
        "seed": int(state["seed"]),
        "ignore_eos": state["ban_eos_token"],
        "grammar": state["grammar_string"],
        "logit_bias": biases + [[token, False] for token in bans],
    }


def setup() -> None:
    shared.model = shared.tokenizer = server = LlamaServer(params["url"], params["model"])
    shared.model_name = server.props["model_alias"]
    shared.args.loader = "llama.cpp"  # for any other it imports transformers
    shared.settings["truncation_length"] = server.n_ctx
    shared.settings["instruction_template_str"] = server.props["chat_template"]


def state_modifier(state: Json) -> Json:
    """Before each prompt is written. A chat then drops old turns to fit the server's context."""
    if not isinstance(server := shared.model, LlamaServer):
        return state
    # Not in `setup`, since building the Model tab resets these.
    shared.bos_token, shared.eos_token = server.bos_token, server.eos_token
    return state | {"truncation_length": min(state["truncation_length"], server.n_ctx)}
