"""Replies without a model: a script stands in for the logits, and all else is the real thing."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
from constrained import END, PROSE, _translate_here, trained_tokenizer
from hotcold.runtime.generate.generation import Generation, Job
from hotcold.runtime.generate.replying import reply_constraint, reply_job
from hotcold.runtime.generate.sampling import Sampling
from hotcold.runtime.server.reply import Choice
from hotcold.runtime.text.chat_format import ChatFormat
from hotcold.runtime.text.conversation import Conversation, Turn
from hotcold.runtime.text.grammar import constraint
from hotcold.runtime.text.replies.asking import Asking

HELLO = [Turn("user", "Hello")]
CONTEXT = 30_000

# As in the real vocabularies, some markers are special, some only added, and the rest plain text.
SPECIAL = """<eos> <turn> </turn> <|start|> <|channel|> <|message|> <|constrain|> <|end|> <|call|>
[TOOL_CALLS] [ARGS] [THINK] [/THINK] <|python_tag|> <|tool_call|> <|/tool_call|> <|tool_call>
<tool_call|> <|"|> <|channel> <channel|> <|tool_call_start|> <|tool_call_end|>"""
ADDED = """<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>
<arg_key> </arg_key> <arg_value> </arg_value>"""


def marked_tokenizer(folder):
    texts = [PROSE, '"}}', '": "', ">\n", '", "', "\n</"]
    names = {"bos_token": "", "eos_token": "<eos>"}
    return trained_tokenizer(folder, 350, texts, SPECIAL.split(), ADDED.split(), names)


@dataclass
class Played:
    choice: Choice
    written: str  # with its markers
    prompt: str

    @property
    def calls(self):
        return [(call.name, call.arguments) for call in self.choice.calls]

    @property
    def parts(self):
        return self.choice.reasoning, self.choice.text, self.calls


class Scripted:
    """A model that writes its script as far as it is let, and at random from there on."""

    def __init__(self, tokenizer, template):
        self.tokenizer, self.chat = tokenizer, ChatFormat(tokenizer, template)
        self.chat._own = True  # so that it ends its turns with the end token
        self._texts = [tokenizer.token_bytes(token) for token in range(tokenizer.vocabulary)]
        self._lengths = np.array(list(map(len, self._texts)))
        closing = b'"]},)\n<' + b"/parameter>"
        self._closing = np.array([len(t) > 0 and t[0] in closing for t in self._texts])

    def prompt(self, messages, **asked):
        tokens = Asking(self.chat, Conversation(messages, **asked), CONTEXT).tokens()
        return self.tokenizer.decode(tokens, keep_special=True)

    def job(self, messages=HELLO, schema=None, **asked):
        asking = Asking(self.chat, Conversation(messages, **asked), CONTEXT, schema is not None)
        runner = SimpleNamespace(tokenizer=self.tokenizer, constraint=self._plain_constraint)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(constraint, "_translate_elsewhere", _translate_here)
            held = reply_constraint(runner, asking, None, schema)
        job = Job(prompt=[], max_tokens=600, sampling=Sampling(temperature=0), constraint=held)
        return reply_job(job, asking), asking

    def play(self, script, max_tokens=5000, seed=0, job=None, **asked):
        job, asking = job or self.job(**asked)
        choice = Choice(0, job, "", reader=asking.reader())
        job = replace(job, max_tokens=max_tokens)
        generation = Generation(job, choice.add, self.tokenizer, 2 * CONTEXT, False)
        rest, random = script.encode(), np.random.default_rng(seed)
        while not generation.finished:
            if rest is None:
                logits = random.gumbel(size=len(self._texts)) + 2.0 * self._closing
                logits += 3.0 * (self._lengths > 4)
            else:
                fits = np.array([rest.startswith(text) for text in self._texts])
                logits = random.random(len(fits)) + 2.0 * self._lengths * fits
                logits[END] = 1.5
            generation.advance(logits.astype(np.float32))
            text = self._texts[generation.history[-1]]
            rest = rest[len(text) :] if rest is not None and rest.startswith(text) else None
        new = [token for token in choice.done.token_ids if token != END]
        written, prompt = (self.tokenizer.decode(t, keep_special=True) for t in (new, job.prompt))
        return Played(choice, written, prompt)

    def _plain_constraint(self, gbnf, schema, cancelled):
        return None if schema is None else constraint.Grammars(self.tokenizer).compile(gbnf, schema)


def template(sign="", generation="", thought="", call="{{ c.function | tojson }}", extra=""):
    """A small template that holds a family's `sign`. With no `call`, it shows none."""
    calls = f"{{% for c in m.tool_calls or [] %}}{call}{{% endfor %}}" if call else ""
    thought = f"{{% if m.reasoning_content %}}{thought}{{% endif %}}"
    return (
        f"{extra}{{% if tools %}}<turn>{sign} {{{{ tools | tojson }}}}</turn>{{% endif %}}"
        f"{{% for m in messages %}}<turn>{{{{ m.role }}}}:{thought}{{{{ m.content }}}}"
        f"{calls}</turn>"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<turn>assistant:{generation}{{% endif %}}"
    )


THOUGHT = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
THINKER = template("<tool_call>", SWITCH, THOUGHT)
