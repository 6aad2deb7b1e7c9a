"""Text from users and models, with U+FFFD for each character that its destination cannot take."""

import re
from collections.abc import Callable
from functools import partial


def _replacing(characters: str) -> Callable[[str], str]:
    # Half of a surrogate pair can be written nowhere.
    return partial(re.compile(f"[{characters}\ud800-\udfff]").sub, "\ufffd")


storable = _replacing("\x00")
"""For Postgres."""
for_name = _replacing("\x00-\x1f")
for_terminal = _replacing("\x00-\x08\x0b-\x1f\x7f-\x9f")
for_xml = _replacing("\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff")
