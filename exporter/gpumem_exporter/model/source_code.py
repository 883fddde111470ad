"""A piece of the user's source code."""

from collections.abc import Mapping
from typing import NamedTuple


class Excerpt(NamedTuple):
    """The source around an allocation site."""

    lines: Mapping[int, str]  # by line number
    file_changed: bool = False  # the file was edited during the run, so no lines are given
    cell: int | None = None  # the n of In[n], for a notebook's cell
