"""Scores the readers of replies on canitoolcall's cases, by its own checks.

Each output is read whole, a character at a time, and in random pieces.
"""

import json
import random
import sys
from collections import Counter, defaultdict

from canitoolcall.checks import case_status, run_checks
from canitoolcall.fixtures import load_families, load_fixtures
from canitoolcall.results import Observation, ParsedToolCall, ParseResult, Status
from hotcold.runtime.text.conversation import Tool
from hotcold.runtime.text.replies.dialect import Dialect
from hotcold.runtime.text.replies.families import THINKING
from hotcold.runtime.text.replies.reader import Reader

THINK = THINKING["think>"]
DIALECTS = {
    "qwen3-hermes": Dialect("hermes", THINK),
    "qwen3-xml": Dialect("qwen-xml", THINK),
    "glm": Dialect("glm", THINK),
    "gpt-oss": Dialect("harmony", THINKING["<|channel|>"]),
    "gemma4": Dialect("gemma4", THINKING["<|channel>"]),
    "mistral": Dialect("mistral", THINKING["[THINK]"]),
    "llama": Dialect("llama3"),
}
BY_MODEL = {
    "mistralai/Mistral-7B-Instruct-v0.3": Dialect("mistral-list"),
    "mistralai/Magistral-Small-2506": Dialect("mistral", THINK),
    "meta-llama/Llama-4-Scout-17B-16E-Instruct": None,
}


def read(dialect, tools, prompt, pieces):
    thinking, phase = dialect.thinking, "start"
    if thinking and prompt.rstrip().endswith(thinking.opening):
        phase = "opened"
    elif thinking and prompt.rstrip().endswith(thinking.closing):
        phase = "closed"
    reader = Reader(dialect, tools, phase)
    parts = [*map(reader.feed, pieces), reader.finish()]
    return ParseResult(
        content="".join(part.text for part in parts),
        reasoning_content="".join(part.reasoning for part in parts),
        tool_calls=tuple(
            ParsedToolCall(call.name, json.dumps(call.arguments))
            for part in parts
            for call in part.calls
        ),
    )


def cut_at_random(text, seed):
    cuts = sorted(random.Random(seed).sample(range(len(text) + 1), len(text) // 4))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def judge(case, family, dialect):
    functions = [tool["function"] for tool in case.tools]
    tools = [Tool(function["name"], "", function.get("parameters")) for function in functions]
    prompts = {model.repo: model.default_generation_prompt for model in family.reference_models}
    prompt = case.generation_prompt
    prompt = prompts.get(case.models[0]) or "" if prompt is None else prompt
    text = case.raw_output
    ways = {"one": [text], "token": list(text)}
    ways |= {f"rand:{seed}:8": cut_at_random(text, seed) for seed in range(1, 6)}
    streams = {name: read(dialect, tools, prompt, pieces) for name, pieces in ways.items()}
    rows = run_checks(case, family, Observation(nonstream=streams["one"], streams=streams))
    return case_status(rows), next((row.detail for row in rows if row.status == Status.FAIL), "")


def main():
    families, counts, others = load_families(), defaultdict(Counter), 0
    for case in load_fixtures():
        if not (dialect := BY_MODEL.get(case.models[0], DIALECTS.get(case.family))):
            others += 1
            continue
        status, detail = judge(case, families[case.family], dialect)
        counts[case.family][status] += 1
        if status not in (Status.PASS, Status.SOFT_PASS):
            print(f"{case.id}: {detail}", file=sys.stderr)
    counts["all"] = sum(counts.values(), Counter())
    print(
        "| Family | Cases | Exact | But for white space at the ends | Failed |\n" + "|---" * 5 + "|"
    )
    for name, count in counts.items():
        exact, soft = count[Status.PASS], count[Status.SOFT_PASS]
        print(f"| {name} | {count.total()} | {exact} | {soft} | {count.total() - exact - soft} |")
    print(f"\n{others} more are for models that hotcold does not run.")


if __name__ == "__main__":
    main()
