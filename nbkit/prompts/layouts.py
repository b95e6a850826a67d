"""A prompt and its other fields, as the row that TRL's or verl's dataset reads."""

from typing import Any

from nbkit.core.names import fold
from nbkit.formats.chat import Chat, decoded, text_of
from nbkit.formats.fields import Field, Location, content_of
from nbkit.prompts.render import Prompt

LAYOUTS = ("trl", "verl")
TRUTH_FIELDS = ("ground_truth", "reward_model", "final_answer", "answer", "solution", "label", "target")
_VERL_COLUMNS = ("ability", "agent_name", "images", "videos")  # it reads these if they are there

Record = dict[str, Any]


def truth_of(record: Record) -> Any:
    """What a reward function would compare with, or None if the record has no usual field for it."""
    fields = {fold(key): value for key, value in record.items() if value is not None}
    value = next((fields[name] for name in TRUTH_FIELDS if name in fields), None)
    return value.get("ground_truth", value) if isinstance(value, dict) else value  # as in verl's layout


def other_fields(prompt: Prompt, field: Field, unit: str) -> Record:
    """The record less what its prompt was made of, and with the answer that closed its chat."""
    used: list[Location] = []
    content_of(prompt.record, field, unit, used)
    # An object that holds the prompt, or a list of turns, holds more than that.
    taken = set() if prompt.first_of_several else {location[0] for location in used if len(location) == 1}
    others = {key: value for key, value in prompt.record.items() if key not in taken}
    if "prompt" in others:
        others[_free_name("original_prompt", others)] = others.pop("prompt")
    if prompt.answer:  # not as `completion`, which TRL keeps from reward functions
        name = "answer" if others.get("answer") is None else _free_name("assistant_answer", others)
        others[name] = "\n".join(map(text_of, prompt.answer))
        calls = [call for message in prompt.answer for call in message.get("tool_calls", ())]
        if calls:
            others[_free_name("answer_tool_calls", others)] = calls
    return others


def trl_row(content: str | Chat, others: Record) -> Record:
    if isinstance(content, str):
        return {"prompt": content} | others
    return {"prompt": content.messages} | others | _setup(content)


def verl_row(chat: Chat, others: Record, source: str, index: int) -> Record:
    """verl hands a reward function only `data_source`, the ground truth and `extra_info`."""
    truth, rest = truth_of(others), dict(others)
    data_source = rest.pop("data_source", None)
    reward_model = {"style": "rule", "ground_truth": truth} | _take_object(rest, "reward_model")
    columns = {name: rest.pop(name) for name in _VERL_COLUMNS if name in rest}
    extra_info = _take_object(rest, "extra_info")
    for key, value in rest.items():
        extra_info[_free_name(key, extra_info)] = value
    return {
        "data_source": source if data_source is None else data_source,
        "prompt": chat.messages,
        **columns,
        "reward_model": reward_model,
        "extra_info": {"index": index} | extra_info,
        **_setup(chat),
    }


def _setup(chat: Chat) -> Record:
    """What a template needs beside the messages, under the names that nbkit reads back."""
    options = dict(chat.options)
    if isinstance(chat.prefill, str):
        options["continue_final_message"] = chat.prefill
    setup = {"tools": chat.tools, "chat_template_kwargs": options}
    return {name: value for name, value in setup.items() if value}


def _take_object(record: Record, key: str) -> Record:
    value = decoded(record.get(key))
    if value is not None and not isinstance(value, dict):
        return {}
    record.pop(key, None)
    return dict(value or {})


def _free_name(name: str, record: Record) -> str:
    while name in record:
        name += "_"
    return name
