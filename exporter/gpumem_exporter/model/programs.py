"""Names that are safe to serve, taken from text that may hold a command line.

Arguments can hold secrets, and folder names can say who works on what, so neither gets through.
They turn up in more than /proc/PID/cmdline. A process title, as setproctitle sets it, is often a
whole command line, and its first 15 bytes become the kernel's name for the process. Job names and
systemd units can hold arguments too.
"""

import re
from pathlib import PurePosixPath

from .text import label_value

KERNEL = "Jupyter kernel"
SPAWNED_WORKER = "multiprocessing worker"
DISPLAY_SERVERS = ("Xorg", "Xwayland", "gnome-shell")

_KERNEL_NAME_LENGTH = 15
_PLAIN_NAME = re.compile(r"(?:[\w.][\w.+-]*)?")
# The parts of well-known titles that name only code: a class, a method, a role or a rank.
_KNOWN_TITLE = re.compile(
    r"""ray::MapWorker\([\w()>.-]*
      | ray::ServeReplica:[\w.:-]*
      | (?:ray|VLLM|sglang)::[\w.]*
      | \w+:\ (?:master|worker)\b""",
    re.VERBOSE,
)
_PYTHON = re.compile(r"(?:python|pypy)[\d.]*[a-z]?")
_PYTHON_SUFFIXES = (".py", ".pyc", ".pyw", ".pyz", ".pex", ".zip")
_OTHER_INTERPRETERS = {"julia": ".jl", "node": ".js", "bash": ".sh", "sh": ".sh"}
_MODULE = re.compile(r"[\w.]+")
# Python's flags can be joined, as in -um. These letters take a value, joined or as the next word.
_FLAG_WITH_VALUE = re.compile(r"-[a-zA-Z]*?([cmWX])(.*)", re.DOTALL)
_PATH_STARTS = ("/", "./", "../", "~/")
# A path with a space in it, as in "/home/ada/my project/train": its first word ends in a folder.
_PATH_WITH_SPACE = re.compile(r"[^\s/]*/\S*+(?:\s++[^\s/-][^\s/]*+)*?\s++[^\s/.~-][^\s/]*+/")
_UNIT_INSTANCE = re.compile(r"@(?![0-9]+\.\w+$).*(?=\.\w+$)")


def program_name(arguments: list[str]) -> str:
    """Return the script, module or title of a command line, or "" if none is safe to show."""
    words = [word for word in arguments if word]
    if not words:
        return ""
    executable = words[0].rpartition("/")[2]
    if not _PYTHON.fullmatch(executable):
        executable = _executable_name(words[0])
        words = [*words[0].split(), *words[1:]]  # a title has all its words in the first argument
    if _PYTHON.fullmatch(executable):
        return _python_program(words[1:]) or executable
    if (suffix := _OTHER_INTERPRETERS.get(executable)) and len(words) > 1:
        is_script = words[1].endswith(suffix) and not words[1].startswith("-")
        return _file_name(words[1]) if is_script else executable
    return executable


def command_name(kernel_name: str, command_line: str = "") -> str:
    """Return what is safe to show of the kernel's name for a process (its `comm`).

    The kernel may have cut a title in the middle of a folder or a password, which only the whole
    title, in `command_line`, can show.
    """
    if len(kernel_name.encode()) >= _KERNEL_NAME_LENGTH:
        # A cut in the middle of a character leaves a replacement character.
        if command_line.startswith(kernel_name.rstrip("\N{REPLACEMENT CHARACTER}")):
            kernel_name = command_line
        elif "/" in kernel_name.partition(" ")[0]:
            return ""
    return _executable_name(kernel_name)[:_KERNEL_NAME_LENGTH]


def job_name(scheduler: str, name: str) -> str:
    """Return a job's name, or only its program if the name is a command line.

    LSF names a job after its whole command unless it is given a name.
    """
    is_command = name.startswith(_PATH_STARTS) or (scheduler == "lsf" and re.search(r"[\s/]", name))
    return program_name([name]) if is_command else name


def safe_saved_names(command: str, job: str, kernel_name: str, scheduler: str) -> tuple[str, str]:
    """Check a process's command and job name from the state file, which may hold them raw.

    The command is "" if it should be read again from the process, whose name is `kernel_name`.
    """
    is_kept = command != kernel_name and command_name(command) == command
    return command if is_kept else "", job_name(scheduler, job)


def unit_name(unit: str) -> str:
    """Return a systemd unit without the argument after its "@", unless that is a number."""
    return label_value(_UNIT_INSTANCE.sub("@", unit))


def notebook_name(session: str) -> str:
    """Name a Jupyter kernel after JPY_SESSION_NAME, in which its server puts the notebook."""
    return label_value(PurePosixPath(session).name) if session.endswith(".ipynb") else KERNEL


def is_notebook(program: str) -> bool:
    return program == KERNEL or program.endswith(".ipynb")


def is_ray_worker(program: str) -> bool:
    return program.startswith("ray::")


def program_family(program: str) -> str:
    """Return what the processes of one program have in common: "VLLM" for "VLLM::Worker_TP0"."""
    return program.partition("::")[0].removesuffix(" worker")


def _executable_name(title: str) -> str:
    """Return the safe part of a well-known title, or else the file name in its first word."""
    if known := _KNOWN_TITLE.match(title):
        return label_value(known[0])
    first_word = next(iter(title.split()), "")
    folder, _, file = first_word.rpartition("/")
    is_url_or_login = "://" in first_word or "@" in file
    is_argument = first_word.startswith("-") or "=" in first_word
    is_interpreter = _PYTHON.fullmatch(file) or file in _OTHER_INTERPRETERS
    if is_url_or_login or is_argument or (not is_interpreter and _PATH_WITH_SPACE.match(title)):
        return ""
    # In "train:/data/set" or "train(/data/set)", the path is an argument of the name before it.
    return _file_name(folder.partition("/")[0] if re.match(r"[^/]*[:(\[,]", folder) else file)


def _file_name(path: str) -> str:
    """Return the last part of a path, up to the first character that is unusual in a name."""
    match = _PLAIN_NAME.match(path.rpartition("/")[2])
    return label_value(match[0]) if match else ""


def _python_program(arguments: list[str]) -> str:
    words = iter(arguments)
    for word in words:
        if word == "-":  # the program comes from standard input, and the rest are its arguments
            break
        if not word.startswith("-"):
            return _python_script(word)
        if word == "--check-hash-based-pycs":
            next(words, "")
        elif flag := _FLAG_WITH_VALUE.fullmatch(word):
            letter, value = flag[1], flag[2] or next(words, "")
            if letter == "c":
                return SPAWNED_WORKER if value.startswith("from multiprocessing.") else "python -c"
            if letter == "m":
                module = label_value(value) if _MODULE.fullmatch(value) else ""
                return KERNEL if module in ("ipykernel", "ipykernel_launcher") else module
    return ""


def _python_script(path: str) -> str:
    """Python can also run a folder, so only what is plainly a script is named."""
    if path.endswith("ipykernel_launcher.py"):
        return KERNEL
    is_script = path.endswith(_PYTHON_SUFFIXES) or PurePosixPath(path).parent.name == "bin"
    return _file_name(path) if is_script else ""
