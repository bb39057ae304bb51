"""The ways to move the channel axis, in the order in which they are asked."""

from jaxact.lowering._core.dispatch import Candidate
from jaxact.lowering._layout import native, portable

MOVE_CHANNELS = [native.MOVE_CHANNELS, Candidate("portable", portable.move_channels)]
