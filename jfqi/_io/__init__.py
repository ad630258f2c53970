"""Readers: files, data frames and other libraries' datasets become logs and models."""

from jfqi._io.log import read_log
from jfqi._io.model import read_mdp
from jfqi._io.peers import from_d3rlpy, from_frame, from_minari, from_mushroom

__all__ = ["from_d3rlpy", "from_frame", "from_minari", "from_mushroom", "read_log", "read_mdp"]
