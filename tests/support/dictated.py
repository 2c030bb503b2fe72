"""A server whose tiny random model says what a test dictates, as far as its grammar lets it."""

from contextlib import contextmanager
from functools import cache

import anthropic
import numpy as np
import pytest
from clients import serve
from hotcold import pipeline
from hotcold.runtime.generate.sampling import Sampler

CONTEXT = 1024
TEMPLATE = (
    "{% for tool in tools or [] %}[tool]{{ tool.function | tojson }}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}<tool_call>"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@cache
def make_bundle(root):
    import tiny
    import transformers

    folder = root / "dictated"
    config = transformers.LlamaConfig(**tiny.LLAMA | {"max_position_embeddings": CONTEXT})
    tiny.random_model(config).save_pretrained(folder / "model")
    tokenizer = tiny.make_tokenizer("llama")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder / "model")
    return pipeline.prepare(folder / "model", folder / "bundle", dense=True, weights="f16").bundle


@contextmanager
def serve_dictated(tmp_path_factory, **options):
    """Set `says` to the reply. `job` and `prompt` are the latest request's."""
    with (
        serve(make_bundle(tmp_path_factory.getbasetemp()), **options) as client,
        pytest.MonkeyPatch.context() as patch,
    ):
        tokenizer, submit = client.service.runner.tokenizer, client.service.submit
        texts = [tokenizer.token_bytes(token) for token in range(tokenizer.vocabulary)]

        def choose(sampler, logits, history, generated):
            rest = client.says.encode()[sum(len(texts[token]) for token in generated) :] or b"</s>"
            allowed = np.flatnonzero(np.isfinite(logits)).tolist()
            fitting = [token for token in allowed if rest.startswith(texts[token])]
            return max(fitting, key=lambda token: len(texts[token]), default=allowed[0])

        def note(job, listen):
            client.job, client.prompt = job, tokenizer.decode(job.prompt, keep_special=True)
            return submit(job, listen)

        patch.setattr(Sampler, "choose", choose)
        patch.setattr(client.service, "submit", note)
        client.says = "Hello there."
        yield client


def anthropic_sdk(client, **key):
    direct = anthropic.DefaultHttpxClient(trust_env=False)  # no proxy
    key = key or {"api_key": "none"}
    return anthropic.Anthropic(base_url=client.url, max_retries=0, http_client=direct, **key)
