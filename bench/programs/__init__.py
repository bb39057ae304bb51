"""Whole programs as people write them, none of which knows of jaxact.

Each imports its libraries when it is built, so that one which does not run spares the others.
"""

from programs import graphs, images, language, reinforcement, science, sequences
from programs.common import PROGRAMS

__all__ = ["PROGRAMS", "graphs", "images", "language", "reinforcement", "science", "sequences"]
