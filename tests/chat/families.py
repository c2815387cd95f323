"""Small stand-ins for each family: its control tokens, and a template that writes calls its way."""

import json
from functools import cache

from transformers import PreTrainedTokenizerFast

from colab_llm.backends.local.output_processor import Choice
from colab_llm.chat.prompts import Prompts
from colab_llm.chat.template import ChatTemplate
from colab_llm.chat.vocabulary import Vocabulary
from colab_llm.engine.messages import Output
from colab_llm.generation import ToolCallDelta
from tests.conftest import CHECKPOINTS

_TURNS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\n' + m.content }}"
    "{% for c in m.tool_calls or [] %}{% set f = c.function %}CALL{% endfor %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %}"
_CALLS = {
    "hermes": "<tool_call>\n{{ f | tojson }}\n</tool_call>",
    "qwen3.5": "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    "llama": "{% if loop.length > 1 %}{{ raise_exception('one call') }}{% endif %}"
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
    "mistral-list": _NINE + "[TOOL_CALLS][{{ f | tojson }}]",
    "mistral": _NINE + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
    "gemma": "<|tool_call>call:{{ f.name }}{{ '{' }}{% for k, v in f.arguments | items %}"
    '{{ k }}:<|"|>{{ v }}<|"|>{% endfor %}}<tool_call|>',
}


def template_writing(call):
    return _TURNS.replace("CALL", call, 1)


TEMPLATES = {name: template_writing(call) for name, call in _CALLS.items()}
TEMPLATES["no tools"] = (
    "{% for m in messages %}<|im_start|>{{ m.role + ' ' + m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)
# Qwen's tags are added tokens but not special ones.
_QWEN = ("<tool_call>", "</tool_call>", "<think>", "</think>")
_SPECIAL = {
    "llama": ("<|python_tag|>", "<|eom_id|>"),
    "mistral-list": ("[TOOL_CALLS]",),
    "mistral": ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"),
    "gemma": ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
}


def vocabulary(template=None, special=(), added=(), bos=False):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(CHECKPOINTS / "gptq-4bit-g128-sym/tokenizer.json"),
        eos_token="<|im_end|>",
        chat_template=template,
        **({"bos_token": "<s>", "add_bos_token": True} if bos else {}),
    )
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.add_tokens(list(added))
    return Vocabulary(tokenizer)


def prompts_of(words, context=4096, thinking=False, **more):
    template = ChatTemplate(words) if words.tokenizer.chat_template else None
    return Prompts(words, context, len(words.tokenizer), thinking, **{"template": template} | more)


@cache
def family(name):
    added = _QWEN if name in ("hermes", "qwen3.5") else ()
    return prompts_of(vocabulary(TEMPLATES[name], _SPECIAL.get(name, ()), added))


def shown(prompts, request):
    return prompts.vocabulary.tokenizer.decode(prompts.encode(request).tokens)


def answered(prompts, request, answer, finish="stop"):
    """The events of a model that writes `answer`, given as text or tokens."""
    tokens = prompts.vocabulary.encode(answer) if isinstance(answer, str) else answer
    choice = Choice(0, request, prompts.encode(request), prompts.vocabulary)
    outputs = [*(Output(0, token) for token in tokens), Output(0, None, finish=finish)]
    return [event for output in outputs if not choice.finished for event in choice.feed(output)]


def text_of(events, kind):
    return "".join(event.text for event in events if isinstance(event, kind))


def calls_of(events):
    pieces = [event for event in events if isinstance(event, ToolCallDelta)]
    return [
        (first.name, json.loads("".join(p.arguments for p in pieces if p.index == first.index)))
        for first in pieces
        if first.id
    ]
