"""A chat's history. llama.cpp keeps the cache of the part that a new turn leaves unchanged."""

from collections.abc import Iterator
from itertools import islice

from ggml_npu.host.chat import Chat


class Conversation:
    def __init__(self, chat: Chat, as_chat: bool, temperature: float, most_tokens: int) -> None:
        self._chat = chat
        self._as_chat = as_chat
        self._temperature = temperature
        self._most_tokens = most_tokens
        self._history: list[str] = []  # the user's turns and the model's, in alternation

    def make_room(self, prompt: str) -> bool:
        """Forgets the oldest turns until an answer fits. Returns whether it forgot any."""
        context, before = self._chat.context, len(self._history)
        if not before or len(self._tokens(prompt, [])) >= context:
            return False  # forgetting would not help
        room = min(self._most_tokens, context // 2)
        while self._history and len(self._tokens(prompt, self._history)) + room > context:
            del self._history[:2]
        return len(self._history) < before

    def answer(self, prompt: str) -> Iterator[str]:
        """The text of each new token. What was written is remembered, even if it is cut short."""
        pieces = self._chat.generate(self._tokens(prompt, self._history), self._temperature)
        for index, piece in enumerate(islice(pieces, self._most_tokens)):
            if not index:
                self._history += [prompt, ""]
            self._history[-1] += piece
            yield piece

    def _tokens(self, prompt: str, history: list[str]) -> list[int]:
        return self._chat.tokenize(prompt, self._as_chat, history)
