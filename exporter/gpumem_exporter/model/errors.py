"""The errors that commands report to the user."""


class UsageError(Exception):
    """Bad input. The message is complete, and is shown without a traceback."""
