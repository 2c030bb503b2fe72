"""`hotcold eval --questions`: what is asked, how both paths reply, and how that is marked."""

import re
from functools import partial

import pytest
from hotcold import pipeline
from hotcold.pipeline.evaluation import questions
from hotcold.pipeline.evaluation.questions import Question, Replier, fitting_prompts, make_questions
from hotcold.runtime import HotcoldError
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.engine import load_model
from msgspec.structs import replace


def solve(text):
    if text.startswith("Subtract"):
        taken, start, factor = map(int, re.findall(r"\d+", text))
        return (start - taken) * factor
    (code,) = re.findall(rf"{text.split()[-1][:-1]} (\d+)", text)
    return int(code)


@pytest.mark.parametrize("kind", questions.KINDS)
def test_questions_are_seeded_varied_and_have_the_right_answers(kind):
    asked = make_questions(kind, 200)
    assert asked[:7] == make_questions(kind, 7) and len(set(asked)) > 195
    assert set(asked).isdisjoint(make_questions(kind, 2, "shown"))
    for question in asked:
        assert question.answer == solve(question.text) > 0
        assert question.working.endswith(f" {question.answer}.")
        for left, right in re.findall(r"(\d+ . \d+) = (\d+)", question.working):
            assert eval(left) == int(right)


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        (" 3 * 400 = 1200. Then 1200 + 52 = 1252.", True),
        (" it is **1,252**\n", True),
        (" 1252 - 2 = 1250.", False),
        (" it is 11252.", False),
        (" it is -1252.", False),
        (" it is 1252.5", False),
        (" I cannot say.", False),
        ("1252", False),  # begun by the dense prefill
    ],
)
def test_a_reply_is_marked_by_its_last_number(prepared, reply, right):
    tokenizer = Bundle(prepared("llama-relu").bundle).tokenizer
    tokens = tokenizer.encode(reply, add_special_tokens=False)
    assert questions.is_right(tokenizer, Question("", "", "", 1252), tokens) == right


def reply_alone(bundle, model, prompt, longest, dense, seen):
    """With nothing shared or batched."""
    model.start(cache := model.new_cache(), prompt.source)
    logits, reply = model.prefill(cache, prompt.tokens), []
    while True:
        seen.add(logits.tobytes())
        reply.append(int(logits.argmax()))
        if len(reply) == longest or reply[-1] <= 2 or "\n" in bundle.tokenizer.decode(reply):
            return reply
        logits = model.decode(cache, reply[-1], dense)


@pytest.mark.parametrize(
    ("name", "ending"),
    [("llama-relu", "</s>\n<s>assistant\nFirst,"), ("opt", "\nA: First,"), ("t5", "\nA:</s>")],
)
def test_shared_and_batched_replies_are_those_of_each_path_alone(
    prepared, monkeypatch, name, ending
):
    bundle = Bundle(prepared(name).bundle)
    asked = make_questions("arithmetic", questions.AT_ONCE + 3)
    (prompts, longest), model = (
        fitting_prompts(bundle, "arithmetic", asked),
        load_model(bundle, 256),
    )
    for question, prompt in zip(asked, prompts, strict=True):
        text = bundle.tokenizer.decode(prompt.source or prompt.tokens, keep_special=True)
        assert text.endswith(question.text + ending) and ". Then " in text  # after an example
    # A random model's replies may well be alike, so their logits are compared too.
    seen, dense, sparse = set(), set(), set()
    monkeypatch.setattr(questions, "check_finite", lambda row, _: seen.add(row.tobytes()) or row)
    alone = partial(reply_alone, bundle, model)
    wanted = [(alone(p, longest, True, dense), alone(p, longest, False, sparse)) for p in prompts]
    assert list(Replier(bundle, model).replies(prompts, longest)) == wanted
    assert seen == dense | sparse and len(sparse - dense) > len(prompts)


def test_the_report_counts_each_paths_answers(hotcold, bundle, monkeypatch):
    tokenizer = Bundle(bundle).tokenizer
    # Each path's error, in turn: both right, dense alone twice, sparse alone, and both wrong.
    errors = [(0, 0), (0, 1), (0, 2), (1, 0), (3, 3), (3, 4)]

    def scripted(self, prompts, longest):
        for prompt, pair in zip(prompts, errors, strict=False):
            text = tokenizer.decode(prompt.tokens).split("user\n")[-1].split("\n")[0]
            yield tuple(tokenizer.encode(f" so {solve(text) + e}.", False) for e in pair)

    monkeypatch.setattr(Replier, "replies", scripted)
    counts = {"only_dense_right": 2, "only_sparse_right": 1, "identical_replies": 2}
    assert hotcold("eval", bundle, "--questions", 11, "--json").json == {
        "questions": {
            kind: {"questions": n, "dense_accuracy": 3 / n, "sparse_accuracy": 2 / n} | counts
            for kind, n in (("arithmetic", 6), ("retrieval", 5))
        }
    }
    table = hotcold("eval", bundle, "--questions", 11).out
    assert re.search(r"Retrieval, 5 +60\.0% +40\.0% +2 +1 +2", table)


def test_questions_are_asked_beside_scoring_text(hotcold, bundle, texts):
    command = ("eval", bundle, "--data", texts[1], "--tokens", 20)
    both = hotcold(*command, "--questions", 3, "--json").json
    assert [kind["questions"] for kind in both.pop("questions").values()] == [2, 1]
    assert both == hotcold(*command, "--json").json
    table = hotcold(*command, "--questions", 2).out
    assert "Perplexity" in table and "Arithmetic, 1" in table


def test_bad_requests_are_refused(hotcold, bundle):
    hotcold("eval", bundle).assert_refused("--data", "--questions")
    hotcold("eval", bundle, "--questions", 1).assert_refused("--questions")
    hotcold("eval", bundle, "--questions", 2, "--reference", "any").assert_refused("--data")
    with pytest.raises(HotcoldError, match="2 or more"):
        pipeline.evaluate_answers(bundle, 0)
    opened = Bundle(bundle)
    opened.spec = replace(opened.spec, max_context=40)
    with pytest.raises(HotcoldError, match="context is 40"):
        fitting_prompts(opened, "retrieval", make_questions("retrieval", 1))
