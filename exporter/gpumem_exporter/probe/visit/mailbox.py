"""The layout of the mailbox, an anonymous file of the process's, and what `inspect` puts in it.

It starts with the probe's record. Then come the visit's reply, if it fails, and the letter: the
code of the visit. So nothing need be installed in the process's container, or written to its disk.
"""

from pathlib import Path

REPLY_AT, LETTER_AT, SIZE = 2**17, 2**17 + 4096, 2**20
_HERE = Path(__file__).parent


def knock(name: str, seconds: float) -> bytes:
    """Return a script that opens a mailbox of this name, and waits so long for the letter."""
    call = f"knock({name!r}, {SIZE}, {LETTER_AT}, {seconds})\n"
    return (_HERE / "knock.py").read_bytes() + call.encode()


def letter() -> bytes:
    """It starts with "#", which tells the process that it is whole. Write that byte last."""
    files = [*sorted(_HERE.with_name("agent").glob("[!_]*.py")), _HERE / "visit.py"]
    sources = {file.stem: file.read_text("utf-8") for file in files}
    call = f"enter(mailbox, {REPLY_AT}, {sources!r})\n"
    return b"#\n" + (_HERE / "loader.py").read_bytes() + call.encode()
