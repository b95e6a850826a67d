"""Chat templates in the styles of well-known models. « and » enclose what is to be trained on."""

import re

MARKERS = ["<|im_start|>", "<|im_end|>", "<|head|>", "<|/head|>", "<|eot|>", "<|eom|>", "<s>", "</s>"]
MARKERS += ["[INST]", "[/INST]", "[CALLS]", "<start_of_turn>", "<end_of_turn>"]

_CALLS = "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
_CHATML_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def _each(answer, other):
    return (
        "{% for m in messages %}{% if m.role == 'assistant' %}"
        + answer
        + "{% else %}"
        + other
        + "{% endif %}{% endfor %}"
    )


_CHATML_OTHER = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
_CHATML = _each("<|im_start|>assistant\n«{{ m.content }}" + _CALLS + "<|im_end|>»{{ '\\n' }}", _CHATML_OTHER)

STYLES = {
    "chatml": _CHATML + _CHATML_PROMPT,
    "no generation prompt": _CHATML,
    "llama 3": "<s>"
    + _each(
        "<|head|>assistant<|/head|>\n\n«{{ m.content | trim }}"
        + _CALLS
        + "{{ '<|eom|>' if m.tool_calls else '<|eot|>' }}»",
        "<|head|>{{ m.role }}<|/head|>\n\n{{ m.content | trim }}<|eot|>",
    )
    + "{% if add_generation_prompt %}<|head|>assistant<|/head|>\n\n{% endif %}",
    # Roles must alternate but for calls and results, and the system text moves to the last question.
    "mistral": "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('alternate') }}{% endif %}"
    "{% endfor %}{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}<s>"
    + _each(
        "«{% if m.tool_calls %}[CALLS]" + _CALLS + "{% else %} {{ m.content | trim }}{% endif %}</s>»",
        "{% if m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]{% elif m.role == 'user' %}[INST] "
        "{% if m is sameas last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }}[/INST]{% endif %}",
    ),
    "gemma": "<s>"
    + _each(
        "<start_of_turn>model\n«{{ m.content | trim }}" + _CALLS + "<end_of_turn>»{{ '\\n' }}",
        "<start_of_turn>user\n{{ m.content | trim }}<end_of_turn>\n",
    )
    + "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}",
    # Only the last answer keeps its thoughts, and gets an empty block if it has none.
    "reasoning": _each(
        "<|im_start|>assistant\n«{% if loop.last %}<think>\n"
        "{{ m.content.split('</think>')[0] if '</think>' in m.content }}\n</think>\n\n{% endif %}"
        "{{ m.content.split('</think>')[-1] }}" + _CALLS + "<|im_end|>»{{ '\\n' }}",
        _CHATML_OTHER,
    )
    + _CHATML_PROMPT,
    "two end tokens": _each(
        "<|head|>assistant\n«{{ m.content }}" + _CALLS + "<|eom|><|eot|>»",
        "<|head|>user\n{{ m.content }}<|eot|>",
    ),
    "plain words": _each(
        "Bot: «{{ m.content }}" + _CALLS + " [done]»{{ '\\n' }}", "{{ m.role }}: {{ m.content }}\n"
    ),
}


def unmarked(style):
    return re.sub("[«»]", "", style)


def with_generation_tags(style):
    return style.replace("«", "{% generation %}").replace("»", "{% endgeneration %}")
