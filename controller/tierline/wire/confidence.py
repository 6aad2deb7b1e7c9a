"""An answer's confidence: the probability of its least likely word.

A word's probability is the product of its tokens', so a label's is that of the whole label. In
JSON only the values have words: keys, punctuation and spacing say nothing about the answer.
"""

from collections.abc import Callable, Mapping


class ConfidenceMeter:
    def __init__(self, *, expects_json: bool) -> None:
        self.expects_json = expects_json
        self.confidence: float | None = None
        """None until a word has been measured."""
        self._word_probability = 1.0
        self._brackets: list[str] = []
        self._is_key = False
        self._in_string = False
        self._is_escaped = False
        self._in_fence = False

    def add(self, piece: str, odds: Callable[[], Mapping[str, float]]) -> None:
        """`odds` gives this token's probability and its rivals'. It is called only on need."""
        if piece.startswith('"') and self._in_string and not (self._is_key or self._is_escaped):
            # Ending `refund` is a choice against `refund_status`, however the end is spelt.
            self._count(sum(p for rival, p in odds().items() if rival.startswith('"')))
            self.add_unmeasured(piece)
            return
        for index, character in enumerate(piece):
            if self._read(character):
                self._count(odds()[piece])
                self.add_unmeasured(piece[index + 1 :])
                return

    def add_unmeasured(self, text: str) -> None:
        for character in text:
            self._read(character)

    def _count(self, probability: float) -> None:
        self._word_probability *= min(probability, 1)
        so_far = 1.0 if self.confidence is None else self.confidence
        self.confidence = min(so_far, self._word_probability)

    def _read(self, character: str) -> bool:
        """Whether the character is part of a word."""
        if self._in_string:
            is_content = self._read_in_string(character)
        else:
            is_content = not self.expects_json or self._read_outside_string(character)
        if is_content and not character.isspace():
            # Scripts written without spaces would otherwise make one word of a whole sentence.
            if character >= "\u2e80" and not "\udc80" <= character <= "\udcff":
                self._word_probability = 1
            return True
        self._word_probability = 1
        return False

    def _read_in_string(self, character: str) -> bool:
        self._in_string = self._is_escaped or character != '"'
        self._is_escaped = character == "\\" and not self._is_escaped
        return self._in_string and not self._is_key

    def _read_outside_string(self, character: str) -> bool:
        if character == '"':
            self._in_string = True
        elif character in "{[":
            self._brackets.append(character)
            self._is_key = character == "{"
        elif character in "}]":
            del self._brackets[-1:]
        elif character in ",:":
            self._is_key = character == "," and self._brackets[-1:] == ["{"]
        elif self._brackets:
            return True
        else:
            # Text around the JSON counts, as a bare label or a tool's name, but not "```json".
            self._in_fence = character == "`" or (self._in_fence and not character.isspace())
            return not self._in_fence
        return False
