"""The openai SDK against a real model."""

import openai
import pydantic
import pytest
from clients import serve
from hotcold import pipeline

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ASK = {"model": "any", "temperature": 0, "max_tokens": 24}
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def sdk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smol") / "bundle"
    pipeline.prepare(SMOL, folder, dense=True, weights="f16")
    with serve(folder, context=256) as client, client.sdk() as sdk:
        yield sdk


def test_a_conversation_streamed_and_not(sdk):
    first = sdk.chat.completions.create(messages=FRANCE, **ASK)
    (choice,) = first.choices
    assert ("Paris" in choice.message.content, choice.finish_reason) == (True, "stop")
    with sdk.chat.completions.stream(messages=FRANCE, **ASK) as stream:
        assert stream.get_final_completion().choices[0].message.content == choice.message.content

    more = [*FRANCE, choice.message, {"role": "user", "content": "And of Italy?"}]
    second = sdk.chat.completions.create(messages=more, **ASK)
    assert "Rome" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens


def test_completions_streamed_and_not(sdk):
    options = ASK | {"prompt": "One, two, three,", "stop": " six"}
    assert sdk.completions.create(**options).choices[0].text == " four, five,"
    pieces = [chunk.choices[0].text for chunk in sdk.completions.create(**options, stream=True)]
    assert "".join(pieces) == " four, five,"
    with pytest.raises(openai.BadRequestError, match="context of 256"):
        sdk.completions.create(**ASK, prompt="word " * 300, stream=True)


def test_structured_output(sdk):
    class Answer(pydantic.BaseModel):
        capital: str

    reply = sdk.chat.completions.parse(messages=FRANCE, response_format=Answer, **ASK)
    assert "Paris" in reply.choices[0].message.parsed.capital
