"""Who holds this GPU's memory, is it leaking, and what to do about it."""

__version__ = "0.3.0"
