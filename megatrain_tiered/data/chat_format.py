"""How a chat template opens and closes an assistant's turn, learned by rendering small chats with it."""

import itertools
import logging
import re
from collections.abc import Iterable
from typing import Any

from megatrain_tiered.data.records import Message, RowError
from megatrain_tiered.data.templates import EOS_AFTER_ANSWERS
from megatrain_tiered.data.tokenizer import Tokenizer, shared_length
from megatrain_tiered.errors import DataError

logger = logging.getLogger(__name__)

_ASKED, _ANSWERED, _ASKED_AGAIN, _ANSWERED_AGAIN = "Qq1qQ", "Zz2zZ", "Qq3qQ", "Zz4zZ"
_PROBE: list[Message] = [
    {"role": role, "content": content}
    for role, content in zip(["user", "assistant"] * 2, (_ASKED, _ANSWERED, _ASKED_AGAIN, _ANSWERED_AGAIN), strict=True)
]
_PROBE_CALL = {"type": "function", "id": "call00001", "function": {"name": "f", "arguments": {"x": _ANSWERED}}}


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        self.template = template
        added = tokenizer.inner.added_tokens_decoder
        self.token_ids = {token.content: index for index, token in added.items() if token.content.strip()}
        self._added = any_of(self.token_ids)
        self._special = {token.content for token in added.values() if token.special}
        try:
            self._learn_endings()
            self._learn_opening()
        except RowError as error:
            raise DataError(f"On a plain chat of two questions and two answers, {error}") from None
        structure = {*self._added.findall(self.render(_PROBE)), tokenizer.inner.eos_token, tokenizer.inner.bos_token}
        self.control = any_of((self._special & structure) | self._endings)
        self.ending = any_of(self._endings)

    def render(self, messages: list[Message], *, prompt: bool = False, **arguments: Any) -> str:
        try:
            return self._tokenizer.inner.apply_chat_template(
                messages, chat_template=self.template, tokenize=False, add_generation_prompt=prompt, **arguments
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise RowError(
                f"the chat template failed: {str(error).rstrip('.')}. Change the chat or use another --chat-template."
            ) from None

    def _learn_endings(self) -> None:
        earlier, last = self._end_tokens()
        eos_token = self._tokenizer.inner.eos_token
        if not (earlier and last) and eos_token:
            logger.warning(
                "The chat template ends an answer with no token that the model could stop on. "
                "%s is put after each answer, in training and in the exported template.",
                eos_token,
            )
            self.template = EOS_AFTER_ANSWERS + self.template
            earlier, last = self._end_tokens()
        if not (earlier and last):
            raise RowError("the chat template ends an answer with no special token. Use another --chat-template.")
        # An ending that only earlier turns have may also occur inside a turn, so generation must not stop on it.
        self.stops = {last}
        self._endings = {earlier, last}
        if ending := self._call_ending():
            self.stops.add(ending)
            self._endings.add(ending)

    def _call_ending(self) -> str | None:
        """The token that ends a tool call. In some templates it is the one that opens the tool's result."""
        messages = [_PROBE[0], {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]}]
        for result in ([], [{"role": "tool", "content": _ASKED_AGAIN, "tool_call_id": _PROBE_CALL["id"]}]):
            try:
                text = self.render(messages + result)
            except RowError:
                return None  # a template need not support tools
            tokens = self._added.findall(text.partition(_ANSWERED)[2].partition(_ASKED_AGAIN)[0])
            if known := [token for token in tokens if token in self._endings or self._is_stop(token)]:
                return known[0]
            if tokens and tokens[-1] in self._special and not result:
                return tokens[-1]
        return None

    def _end_tokens(self) -> tuple[str | None, str | None]:
        """The token that ends an earlier answer, and the one that ends the last."""
        text = self.render(_PROBE)
        if not all(message["content"] in text for message in _PROBE):
            raise RowError("the chat template leaves out a message. Use another --chat-template.")
        after_last = text.rpartition(_ANSWERED_AGAIN)[2]
        earlier = self._end_token(text.partition(_ANSWERED)[2].partition(_ASKED_AGAIN)[0])
        return earlier, earlier if earlier and earlier in after_last else self._end_token(after_last)

    def _end_token(self, text: str) -> str | None:
        """Of the first tokens that stand together in `text`, one that the model stops on, or else the first."""
        matches = list(self._added.finditer(text))
        together = matches[:1]
        for previous, match in itertools.pairwise(matches):
            if previous.end() != match.start():
                break
            together.append(match)
        tokens = [match[0] for match in together]
        return next(filter(self._is_stop, tokens), tokens[0] if tokens else None)

    def _is_stop(self, token: str) -> bool:
        return self.token_ids[token] in self._tokenizer.stop_ids

    def _learn_opening(self) -> None:
        prompt = self.render(_PROBE[:1], prompt=True).rpartition(_ASKED)[2]
        start = shared_length(prompt, self.render(_PROBE[:1]).rpartition(_ASKED)[2])
        end = shared_length(prompt, self.render(_PROBE).partition(_ASKED)[2])
        for token in self._added.finditer(prompt):  # <think> and </think> share a character, but no token
            if token.start() < end < token.end():
                end = token.start()
        self.header = prompt[start:end]  # opens every assistant turn; some templates have none
        self.prompt_only = prompt[end:]  # follows it when generating but not in earlier turns, as <think> may
