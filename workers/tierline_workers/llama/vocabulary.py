"""A model's tokenizer and chat template."""

import ctypes
import re
import secrets
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from tierline.base.errors import ConfigError, one_line
from tierline.wire.model import EngineError
from tierline_workers.llama import native
from tierline_workers.llama.prefixes import shared_length
from tierline_workers.llama.prompt import Turn, merge_neighbours
from tierline_workers.llama.token_tree import TokenTree

_SPECIAL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN


class Vocabulary:
    def __init__(self, model: native.Model) -> None:
        self._model, handle, name = model, model.vocabulary, model.path
        if not (template := llama_cpp.llama_model_chat_template(model.handle, None)):
            raise ConfigError(f"{name} has no chat template; use an instruction-tuned model")
        self.handle = handle
        self.size = llama_cpp.llama_vocab_n_tokens(handle)
        self._bos = llama_cpp.llama_vocab_bos(handle)
        special = [
            token
            for token in range(self.size)
            if llama_cpp.llama_vocab_get_attr(handle, token) & _SPECIAL
        ]
        self._pieces = _read_pieces(handle, self.size)
        self.end_tokens = [token for token in range(self.size) if self.is_end(token)]
        # A grammar would count a control token's spelling as text, though the caller never sees it.
        for token in special:
            self._pieces[token] = b""
        writable = [token for token, piece in enumerate(self._pieces) if piece]
        self.writable_tokens = np.union1d(writable, self.end_tokens).astype(np.int32)
        """Those that print something, or end a reply."""
        self.tree = TokenTree(self._pieces, self.end_tokens)

        # A message that spells a control token gets this mark after its first character.
        # The prompt is tokenized in pieces between marks, so the spelling is never seen whole.
        self._mark = secrets.token_hex(16)
        spellings = "|".join(re.escape(text) for text in map(self._spelling, special) if text)
        self._special_start = re.compile(f"(?={spellings or '(?!)'}).", re.DOTALL)

        try:
            self._formatter = Jinja2ChatFormatter(
                template.decode(),
                eos_token=self._spelling(llama_cpp.llama_vocab_eos(handle)),
                bos_token=self._spelling(self._bos),
            )
            self._render([Turn("user", "Hello")])
        except Exception as error:  # a template is a program, and can raise anything
            raise ConfigError(
                f"the chat template of {name} does not run ({one_line(error)}); "
                "use another build of the model"
            ) from error
        self._has_system_role = self._shows_system_turn()

    def encode_chat(self, turns: list[Turn]) -> list[int]:
        """The prompt for the assistant's next turn. Only the template makes control tokens."""
        if not self._has_system_role:
            turns = merge_neighbours(
                [Turn("user", turn.content) if turn.role == "system" else turn for turn in turns]
            )
        marked = [
            Turn(turn.role, self._special_start.sub(rf"\g<0>{self._mark}", turn.content))
            for turn in turns
        ]
        try:
            prompt = self._render(marked)
        except Exception as error:
            raise EngineError(
                "bad_request", f"the model's chat template refused the messages ({one_line(error)})"
            ) from error
        tokens = [token for piece in prompt.split(self._mark) for token in self.encode(piece)]
        if llama_cpp.llama_vocab_get_add_bos(self.handle) and tokens[:1] != [self._bos]:
            tokens.insert(0, self._bos)
        return tokens

    def count_instructions(self, turns: list[Turn], tokens: list[int]) -> int:
        """How many of the `tokens` of these turns come before the first word of the user."""
        system = [turn for turn in turns[:1] if turn.role == "system"]
        # The mark makes no token, yet the template sees a message that is not empty.
        bare = self.encode_chat([*system, Turn("user", self._mark)])
        return shared_length(np.array(bare, dtype=np.int32), np.array(tokens, dtype=np.int32))

    def encode(self, text: str, *, is_plain: bool = False) -> list[int]:
        """Reads the spelling of a control token as that token, unless the text `is_plain`."""
        return self._model.tokenize(text, reads_controls=not is_plain)

    def piece(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character."""
        return self._pieces[token]

    def is_end(self, token: int) -> bool:
        return bool(llama_cpp.llama_vocab_is_eog(self.handle, token))

    def _spelling(self, token: int) -> str:
        if token < 0:
            return ""
        return str(llama_cpp.llama_vocab_get_text(self.handle, token), errors="replace")

    def _render(self, turns: list[Turn]) -> str:
        messages: list[Any] = [{"role": turn.role, "content": turn.content} for turn in turns]
        # A grammar leaves no room for reasoning, so templates that offer it are told to skip it.
        return self._formatter(messages=messages, enable_thinking=False).prompt

    def _shows_system_turn(self) -> bool:
        try:
            return self._mark in self._render([Turn("system", self._mark), Turn("user", "Hello")])
        except Exception:
            return False


def _read_pieces(handle: llama_cpp.llama_vocab_p, size: int) -> list[bytes]:
    pieces = []
    buffer = ctypes.create_string_buffer(64)
    for token in range(size):
        while (
            length := llama_cpp.llama_token_to_piece(handle, token, buffer, len(buffer), 0, False)
        ) < 0:
            buffer = ctypes.create_string_buffer(-length)
        pieces.append(buffer.raw[:length])
    return pieces
