"""Keys, limits, keep-alive and failures, as the SDKs meet them on Responses and on Messages."""

import anthropic
import openai
import pytest
from clients import held_back, wait_until
from dictated import anthropic_sdk, serve_dictated
from hotcold.runtime.server import exchange

HI = [{"role": "user", "content": "Hi"}]

pytestmark = pytest.mark.parametrize("sdk", [openai, anthropic], ids=lambda sdk: sdk.__name__)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with serve_dictated(tmp_path_factory, slots=1, max_queue=0, api_key="secret") as client:
        yield client


def stream(client, sdk, key="secret"):
    if sdk is openai:
        return client.sdk(key).responses.stream(model="any", input=HI)
    messages = anthropic_sdk(client, auth_token=key).messages
    return messages.stream(model="any", messages=HI, max_tokens=50)


def answer(client, sdk, key="secret"):
    with stream(client, sdk, key) as events:
        return events.get_final_response().output_text if sdk is openai else events.get_final_text()


def error_type(raised):
    body = raised.value.body
    return body.get("error", body)["type"]


def test_a_wrong_key_can_neither_ask_nor_count(client, sdk):
    with pytest.raises(sdk.AuthenticationError) as raised:
        answer(client, sdk, "wrong")
    assert error_type(raised) == "authentication_error"
    path = "/v1/responses/input_tokens" if sdk is openai else "/v1/messages/count_tokens"
    assert client(path, {}).status == 401


def test_closing_a_stream_frees_its_place(client, sdk):
    scheduler = client.service.runner.scheduler
    decoded = scheduler.totals.decoded_tokens
    with held_back(client):
        with stream(client, sdk), pytest.raises(sdk.RateLimitError) as raised:
            answer(client, sdk)
        wait_until(lambda: not client.service.exchanges)
    wait_until(lambda: not scheduler.load)
    assert (error_type(raised), scheduler.totals.decoded_tokens) == ("rate_limit_error", decoded)
    assert answer(client, sdk) == client.says


def test_keep_alives_may_come_anywhere(client, sdk, monkeypatch):
    monkeypatch.setattr(exchange, "SILENT_SECONDS", 1e-4)
    assert answer(client, sdk) == client.says


def test_a_failure_within_a_stream_is_raised(client, sdk, monkeypatch):
    monkeypatch.setattr(client, "says", None)  # which breaks the sampler
    with pytest.raises(sdk.APIError, match="The server failed") as raised:
        answer(client, sdk)
    assert error_type(raised) == ("server_error" if sdk is openai else "api_error")
