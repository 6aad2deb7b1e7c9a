"""What the labels page takes from the dashboard's words."""

from tierline.dashboard.blocks import TONES
from tierline.dashboard.words import messages_in

__all__ = ["TONES", "messages_in"]
