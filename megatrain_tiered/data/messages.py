"""Messages in the OpenAI and ShareGPT styles, brought into the one form that chat templates expect."""

from collections.abc import Mapping
from typing import Any

from megatrain_tiered.data.columns import plain_name
from megatrain_tiered.data.records import Message, RowError, shown
from megatrain_tiered.data.values import as_list, as_object, as_text, parsed

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
    "system": "system",
    "developer": "developer",
}
_KEYS = {"from": "role", "value": "content"}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def read_messages(value: Any, name: str) -> tuple[list[Message], list[bool]]:
    """The messages, and for each whether it is trained."""
    messages, trained = [], []
    for index, item in enumerate(as_list(value, name)):
        where = f"{name}[{index}]"
        if not isinstance(item, Mapping):
            raise RowError(f"{where} is {shown(item)}, but must be an object with a role and content.")
        message = {_KEYS.get(key := plain_name(raw), key): member for raw, member in item.items() if member is not None}
        weight = message.pop("weight", 1)
        if weight not in (0, 1):
            raise RowError(f"{where} has the weight {shown(weight)}, but only 0 (not trained) and 1 are supported.")
        messages.append(_message(message, where))
        trained.append(messages[-1]["role"] == "assistant" and weight == 1)
    return messages, trained


def read_tools(value: Any) -> list[Any] | None:
    """Tool definitions, with a bare function schema wrapped as OpenAI's format has it."""
    tools = [as_object(tool, f"tools[{index}]") for index, tool in enumerate(as_list(value, "tools"))]
    return [
        tool if "type" in tool or "function" in tool else {"type": "function", "function": tool} for tool in tools
    ] or None


def says_something(message: Message) -> bool:
    return bool(message["content"].strip()) or any(message.get(key) for key in ("tool_calls", *REASONING_KEYS))


def _message(message: Message, where: str) -> Message:
    if "role" not in message:
        raise RowError(f"{where} has no role. Give each message a role and content, or from and value.")
    speaker = plain_name(message["role"])
    if speaker not in _ROLES:
        raise RowError(f"{where} has the role {shown(message['role'])}, but must have system, user, assistant or tool.")
    message["role"] = _ROLES[speaker]
    calls = as_list(message.pop("tool_calls", None), f"{where}.tool_calls")
    if "function_call" in message:
        calls.append(message.pop("function_call"))
    if speaker == "function_call":
        called = parsed(message.pop("content", None), f"{where}.value")
        calls += called if isinstance(called, list) else [called]
    if calls:
        message["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)]
    elif "content" not in message and not any(key in message for key in REASONING_KEYS):
        raise RowError(f"{where} has no content. Give each message a role and content, or from and value.")
    message["content"] = _content(message.get("content"), f"{where}.content")
    return message


def _content(content: Any, where: str) -> str:
    if isinstance(content, str) or not hasattr(content, "__len__") or isinstance(content, Mapping | bytes):
        return as_text(content, where)
    texts = []
    for index, part in enumerate(as_list(content, where)):
        if isinstance(part, Mapping):
            if part.get("type", "text") not in ("text", "input_text", "output_text") or "text" not in part:
                raise RowError(
                    f"{where}[{index}] is not a text part (its type is {shown(part.get('type'))}), "
                    "and only text is trained. Remove the part or the row."
                )
            part = part["text"]
        texts.append(as_text(part, f"{where}[{index}]"))
    return "".join(texts)


def _tool_call(value: Any, where: str) -> dict[str, Any]:
    call = as_object(value, where)
    if "function" not in call:
        call = {key: call.pop(key) for key in ("id", "type") if key in call} | {"function": call}
    function = as_object(call["function"], f"{where}.function")
    if not isinstance(function.get("name"), str):
        raise RowError(f"{where} has no function name. A tool call needs a name and arguments.")
    # Templates apply tojson to the arguments, which would quote a string of JSON a second time.
    function["arguments"] = as_object(function.get("arguments"), f"{where}.arguments")
    return {"type": "function", **call, "function": function}
