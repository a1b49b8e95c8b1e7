"""Chat templates in the styles of four model families, with tokenizers and conversations.

Each template marks its answers, so that transformers can give a mask. Our code gets it unmarked.
"""

import functools
import json
import pathlib
import random
import re

from tests import helpers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
G, END = "{% generation %}", "{% endgeneration %}"

LLAMA = (
    "{{ bos_token }}{% if tools %}<|head|>system<|/head|>{{ tools | tojson(indent=1) }}<|eot|>{% endif %}"
    "{% for m in messages %}{{ '<|head|>' + m.role + '<|/head|>\n\n' }}"
    "{% if m.tool_calls %}" + G + "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}<|eom|>" + END
    + "{% elif m.role == 'assistant' %}" + G + "{{ m.content | trim }}<|eot|>" + END
    + "{% elif m.role == 'tool' %}{{ m.content | tojson }}<|eot|>"
    "{% else %}{{ m.content | trim }}<|eot|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|head|>assistant<|/head|>\n\n' }}{% endif %}"
)  # fmt: skip
# The system message moves into the last question, and nothing prompts for an answer.
MISTRAL = (
    "{% set system = messages[0].content if messages[0].role == 'system' else none %}{{ bos_token }}"
    "{% set last = (messages | selectattr('role', 'equalto', 'user') | list)[-1] %}"
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "{{ '[INST] ' }}{% if system and m is sameas last %}{{ system + '\n\n' }}{% endif %}{{ m.content + ' [/INST]' }}"
    "{% elif m.role == 'tool' %}[RESULT]{{ m.content }} for {{ m.tool_call_id }}[/RESULT]"
    "{% elif m.tool_calls %}" + G + "[CALLS]{{ m.tool_calls | tojson }}{{ eos_token }}" + END
    + "{% else %}" + G + "{{ ' ' + m.content | trim + eos_token }}" + END + "{% endif %}{% endfor %}"
)  # fmt: skip
GEMMA = (
    "{{ bos_token }}{% set ns = namespace(first='') %}{% for m in messages %}"
    "{% if m.role == 'system' %}{% set ns.first = m.content + '\n\n' %}{% continue %}{% endif %}"
    "{% if m.role == 'user' %}{{ '<turn>user\n' + ns.first + m.content | trim + '</turn>\n' }}{% set ns.first = '' %}"
    "{% elif m.role == 'assistant' %}{{ '<turn>model\n' }}" + G + "{{ m.content | trim }}</turn>" + END + "{{ '\n' }}"
    "{% else %}{{ raise_exception('No such role') }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<turn>model\n' }}{% endif %}"
)  # fmt: skip
# Thinking is kept only after the last question.
QWEN = (
    "{% set ns = namespace(last=0) %}{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}{% endfor %}"
    "{% if tools %}{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}"
    "{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% set answer = m.content.split('</think>')[-1].lstrip('\n') %}"
    "{% set thought = m.reasoning_content or (m.content.split('</think>')[0].replace('<think>', '') if '</think>' in m.content else '') %}"
    "{{ '<|im_start|>assistant\n' }}" + G
    + "{% if loop.index0 > ns.last and (loop.last or thought) %}{{ '<think>\n' + thought.strip() + '\n</think>\n\n' }}{% endif %}{{ answer }}"
    "{% for c in m.tool_calls or [] %}{{ '<call>' + c.function | tojson + '</call>' }}{% endfor %}<|im_end|>" + END + "{{ '\n' }}"
    "{% elif m.role == 'tool' %}{{ '<|im_start|>user\n<response>' + m.content + '</response><|im_end|>\n' }}"
    "{% else %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)  # fmt: skip
CHATML = (
    "{% for m in messages %}{% if loop.first and m.role != 'system' %}"
    "{{ '<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n' }}{% endif %}"
    "{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}" + G + "{{ m.content }}<|im_end|>" + END
    + "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
)  # fmt: skip
# By style: the template, the tokenizer that it builds on, its new special tokens, and its BOS.
STYLES = {
    "llama": (LLAMA, SMOL, ["<|begin|>", "<|head|>", "<|/head|>", "<|eot|>", "<|eom|>"], "<|begin|>"),
    "mistral": (MISTRAL, "google-t5/t5-small", ["<s>", "[CALLS]", "[RESULT]", "[/RESULT]"], "<s>"),
    "gemma": (GEMMA, SMOL, ["<bos>", "<turn>", "</turn>"], "<bos>"),
    "qwen": (QWEN, SMOL, [], None),
}  # fmt: skip


def unmarked(template):
    return re.sub("{% (end)?generation %}", "", template)


@functools.cache
def _files(style):
    template, base, tokens, bos = STYLES[style]
    description = json.loads(pathlib.Path(helpers.tokenizer_file(base)).read_text())
    first = len(description["model"]["vocab"])
    rules = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    for number, token in enumerate(tokens, first):
        description["added_tokens"].append(
            {"id": number, "content": token, "special": True, **rules}
        )
    text = [{"Sequence": {"id": "A", "type_id": 0}}]
    description["post_processor"] = bos and {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": bos, "type_id": 0}}, *text],
        "pair": text,
        "special_tokens": {bos: {"id": bos, "ids": [first], "tokens": [bos]}},
    }
    eos = "<|im_end|>" if base == SMOL else "</s>"
    config = {"bos_token": bos, "eos_token": eos, "pad_token": eos}
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    return {
        "tokenizer.json": json.dumps(description),
        "tokenizer_config.json": json.dumps(config),
        "chat_template.jinja": unmarked(template),
    }


def model(style):
    """The name of a model's folder, or of SmolLM2."""
    if style == "smol":
        helpers.tokenizer_file(SMOL)
        return SMOL
    for name, content in _files(style).items():
        helpers.write(f"{style}/{name}", content)
    return style


def conversations(count, with_tools=False, seed=0):
    """Rows whose messages repeat each other, spell headers, and have odd spaces at their ends."""
    draw = random.Random(seed)
    odd = ["assistant", "model\n", "[/INST]", "naïve 日本語 🙂", "Yes.", "<think>hm</think>\n\nNo"]

    def text():
        body = draw.choice(draw.choice([odd, helpers.prose(300)]))
        return draw.choice(["", "", " ", "\n"]) + body + draw.choice(["", "", " ", "\n\n"])

    rows = []
    for _ in range(count):
        messages = [{"role": "system", "content": text()}] * (draw.random() < 0.4)
        calls = with_tools and draw.random() < 0.5
        for turn in range(draw.randint(1, 3)):
            messages.append({"role": "user", "content": text()})
            if calls:
                function = {"name": "look_up", "arguments": {"q": text()}}
                call = {"id": f"call{turn}", "type": "function", "function": function}
                messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
                messages.append({"role": "tool", "content": text(), "tool_call_id": call["id"]})
            messages.append({"role": "assistant", "content": text()})
            if draw.random() < 0.2:
                messages[-1]["reasoning"] = text()
        tools = [{"type": "function", "function": {"name": "look_up", "description": "<é>"}}]
        rows.append({"messages": messages, **({"tools": tools} if calls else {})})
    return rows


def jsonl(path, rows):
    return helpers.write(path, list(map(json.dumps, rows)))


def chat(*texts):
    """A row in which the user and the assistant take turns."""
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}
