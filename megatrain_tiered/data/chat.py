"""Renders a chat once, in full, and finds the characters that the assistant would generate.

Rendering each prefix would take quadratic time, and fails where a template rewrites earlier turns.
Instead the message before each answer gets a mark, which shows where it ends in the full text. The
answer starts after the generation prompt that follows the mark, and runs through the next
end-of-turn token. A template's generation markers are not needed, and so cannot be wrong.
"""

import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatrain_tiered.data.chat_format import ChatFormat
from megatrain_tiered.data.records import Chat, Message, RowError

Span = tuple[int, int]

# Unicode sets these noncharacters aside for a program's internal use.
_MARK, _ESCAPE = "\ufdd0", "\ufdd1"
_FIX = "Change the chat, or use another template, such as --chat-template chatml."


@dataclass(frozen=True)
class Rendering:
    text: str
    trained: list[Span]
    quoted: list[Span]  # control tokens that a message only mentions, which must be encoded as ordinary text
    stop_ids: set[int]


def render_chat(chat: Chat, form: ChatFormat) -> Rendering:
    quotes: dict[str, str] = {}

    def disguise(match: re.Match[str]) -> str:
        stand_in = _ESCAPE + match[0][1:]  # of the same length, so that positions hold
        quotes[stand_in] = match[0]
        return stand_in

    def disguised(text: str) -> str:
        if _MARK in text or _ESCAPE in text:
            raise RowError("a message holds U+FDD0 or U+FDD1, which are not characters. Remove them.")
        return form.control.sub(disguise, text)

    messages, tools = _map_strings([chat.messages, chat.tools], disguised)
    arguments = {**chat.template_arguments, "tools": tools}
    try:
        turns = _Turns(form, messages, arguments)
    except RowError as error:
        try:
            turns = _Turns(form, list(map(_with_string_arguments, messages)), arguments)
        except (RowError, TypeError):
            raise error from None
    spans = turns.trained_spans(chat.trained)
    text, quoted = turns.text, []
    stop_ids = {form.token_ids[stop] for stop in form.stops for _, end in spans if text.endswith(stop, 0, end)}
    for stand_in in sorted(quotes, key=len, reverse=True):
        quoted += [match.span() for match in re.finditer(re.escape(stand_in), text)]
        text = text.replace(stand_in, quotes[stand_in])
    return Rendering(text, spans, sorted(quoted), stop_ids)


def _with_string_arguments(message: Message) -> Message:
    """Some templates, such as DeepSeek's, take a tool call's arguments only as a string of JSON."""
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**message, "tool_calls": calls} if calls else message


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(member, change) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return value


class _Turns:
    """The assistant's turns in one chat."""

    def __init__(self, form: ChatFormat, messages: list[Message], arguments: dict[str, Any]) -> None:
        self._form, self._messages, self._arguments = form, messages, arguments
        groups = itertools.groupby(range(len(messages)), lambda index: messages[index]["role"] == "assistant")
        self._runs = [list(run) for is_assistant, run in groups if is_assistant]
        self._prompts: dict[str, str] = {}  # what follows a mark when generating, by the marked message's role
        self.text = form.render(messages, **arguments)
        # A mark at the end changes the text of a template that looks at how a message ends.
        for self._at_end in (True, False):
            self._marked = self._with_marks()
            pieces = form.render(self._marked, **arguments).split(_MARK)
            if "".join(pieces) == self.text:
                break
        else:
            raise RowError(f"the assistant's turns cannot be found in what the chat template renders. {_FIX}")
        self._marks = list(itertools.accumulate(map(len, pieces[:-1])))
        if len(self._marks) != sum(run[0] > 0 for run in self._runs):
            roles = " or ".join(sorted({messages[run[0] - 1]["role"] for run in self._runs if run[0] > 0}))
            raise RowError(f"the chat template leaves out or repeats a {roles} message. {_FIX}")

    def trained_spans(self, trained: list[bool]) -> list[Span]:
        marks = self._marks if self._runs[0][0] > 0 else [0, *self._marks]
        spans: list[Span] = []
        for run, mark, limit in zip(self._runs, marks, [*marks[1:], len(self.text)], strict=True):
            found = self._spans(self._start(run[0], mark, limit), limit, len(run))
            if not found or (len(found) != len(run) and len({trained[index] for index in run}) > 1):
                raise RowError(f"the chat template gives message {run[0] + 1} no end-of-turn token. {_FIX}")
            for index in run:
                self._check_calls(index, found[0][0], found[-1][1])
            flags = [trained[index] for index in run] if len(found) == len(run) else [trained[run[0]]] * len(found)
            spans += itertools.compress(found, flags)
        return spans

    def _with_marks(self) -> list[Message]:
        marked = list(self._messages)
        for index in (run[0] - 1 for run in self._runs if run[0] > 0):
            content = marked[index]["content"]
            end = len(content.rstrip())
            at = end if self._at_end else (end + len(content) - len(content.lstrip())) // 2
            marked[index] = {**marked[index], "content": content[:at] + _MARK + content[at:]}
        return marked

    def _start(self, index: int, mark: int, limit: int) -> int:
        """Where generation would begin for the assistant's message `index`."""
        form = self._form
        if index > 0:
            role = self._messages[index - 1]["role"]
            if self._at_end and role in self._prompts and (start := self._after(self._prompts[role], mark)):
                return start
            prompt = form.render(self._marked[:index], prompt=True, **self._arguments).rpartition(_MARK)[2]
            if prompt.strip():  # a blank one would match anywhere
                self._prompts[role] = prompt
            if start := self._after(prompt, mark):
                return start
        if form.header and (found := self.text.find(form.header, mark, limit)) >= 0:
            return self._after(form.header + form.prompt_only, found)
        raise RowError(f"the chat template does not show where message {index + 1}, the assistant's, starts. {_FIX}")

    def _after(self, prompt: str, position: int) -> int:
        """Where `prompt` ends if it stands at `position`, or else 0."""
        for opening in (prompt, prompt.removesuffix(self._form.prompt_only)):
            if self.text.startswith(opening, position):
                return position + len(opening)
        return 0

    def _spans(self, start: int, limit: int, messages: int) -> list[Span]:
        """The turns of `messages` assistant messages in a row."""
        form = self._form
        header = re.compile(r"\s*" + re.escape(form.header.lstrip()))
        spans: list[Span] = []
        while ending := form.ending.search(self.text, start, limit):
            spans.append((start, ending.end()))
            following = header.match(self.text, ending.end(), limit)
            if not following or (not form.header.strip() and len(spans) >= messages):
                break
            start = following.end()
        # One message in several parts, such as reasoning and answer: the model generates what is between them too.
        return [(spans[0][0], spans[-1][1])] if spans and messages == 1 else spans

    def _check_calls(self, index: int, start: int, end: int) -> None:
        for call in self._messages[index].get("tool_calls", ()):
            if self.text.find(call["function"]["name"], start, end) < 0:
                raise RowError(f"message {index + 1} calls a tool, and the chat template leaves the call out. {_FIX}")
