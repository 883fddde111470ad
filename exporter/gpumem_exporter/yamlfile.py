"""Reads our YAML files, with errors that name the file, the line, the key and the cause.

Values are taken from the parse tree, so `node_name: 007` and `team: no` stay the text they are.
"""

import difflib
import re
from collections.abc import Collection
from pathlib import Path
from typing import NoReturn

import yaml

from gpumem_exporter.errors import UsageError
from gpumem_exporter.text import printable

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
_FALSE_SPACE = re.compile(rb" *\t\s*[^\s#]|(?: *-?|[^#:]*:)\xc2\xa0")
_NULL = "tag:yaml.org,2002:null"


class Value:
    def __init__(self, file: Path, key: str, node: yaml.Node | None) -> None:
        self._file, self._key = file, key
        self._node = None if node is None or node.tag == _NULL else node

    def __bool__(self) -> bool:
        return self._node is not None

    def fail(self, cause: str) -> NoReturn:
        line = f", line {self._node.start_mark.line + 1}" if self._node else ""
        key = f"{self._key}: " if self._key else ""
        raise UsageError(printable(f"{self._file}{line}: {key}{cause}"))

    def text(self, default: str = "") -> str:
        if self._node is None:
            return default
        if not isinstance(self._node, yaml.ScalarNode):
            self.fail("expected one value, not a list or a mapping")
        return str(self._node.value)

    def path(self, default: Path) -> Path:
        """Relative paths start at the file's folder."""
        return self._file.parent / self.text() if self else default

    def number(self, default: float, lowest: float, highest: float) -> float:
        try:
            number = float(self.text(str(default)))
        except ValueError:
            self.fail(f"expected a plain number such as {default:g}, found {self.text()!r}")
        if not lowest <= number <= highest:
            self.fail(f"must be from {lowest:g} to {highest:g}, found {self.text()}")
        return number

    def whole_number(self, default: int, lowest: int, highest: int) -> int:
        number = self.number(default, lowest, highest)
        if self and not self.text().strip().replace("_", "").isdecimal():
            self.fail(f"expected a whole number in digits, found {self.text()!r}")
        return int(number)

    def choice(self, options: Collection[str], default: str) -> str:
        for option in options:
            if option.lower() == self.text(default).strip().lower():
                return option
        self.fail(f"{self.text()!r} is not supported; use one of {', '.join(options)}")

    def flag(self, default: bool) -> bool:
        spellings = yaml.SafeLoader.bool_values
        return spellings[self.choice(spellings, str(default))]

    def items(self) -> list["Value"]:
        if self._node is None:
            return []
        if not isinstance(self._node, yaml.SequenceNode):
            self.fail("expected a list, with '- ' before each item")
        return [Value(self._file, self._key, node) for node in self._node.value]

    def entries(self, fold_case: bool = False) -> dict[str, "Value"]:
        """A mapping whose keys the user chooses."""
        if self._node is None:
            return {}
        if not isinstance(self._node, yaml.MappingNode):
            self.fail("expected 'key: value' lines, with a space after the colon")
        found: dict[str, Value] = {}
        for key_node, node in self._node.value:
            key = Value(self._file, self._key, key_node)
            name = key.text().strip().lower() if fold_case else key.text()
            if name in found:
                key.fail(f"{name!r} is given twice")
            found[name] = self._child(name, node)
        return found

    def section(self, keys: Collection[str]) -> dict[str, "Value"]:
        """A mapping of our own keys, in any letter case. Those left out are empty values."""
        found = self.entries(fold_case=True)
        for name, value in found.items():
            if name not in keys:
                close = difflib.get_close_matches(name, keys, n=1, cutoff=0.75)
                guess = f" (did you mean {close[0]!r}?)" if close else ""
                value.fail(f"unsupported key{guess}; the keys here are {', '.join(keys)}")
        return {key: found.get(key, self._child(key, None)) for key in keys}

    def _child(self, name: str, node: yaml.Node | None) -> "Value":
        return Value(self._file, f"{self._key}.{name}" if self._key else name, node)


def load(file: Path) -> Value:
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise UsageError(f"{file}: larger than the limit of {MAX_BYTES // 1024} KiB")
        _check_spacing(file, content)
        _check_depth(file, content)
        documents = [Value(file, "", node) for node in yaml.compose_all(content, yaml.SafeLoader)]
    except OSError as error:
        raise UsageError(f"{file}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{file}{line}: not valid YAML: {error.problem}") from error
    except yaml.reader.ReaderError as error:
        cause = f"not UTF-8 text: {error.reason} at position {error.position}; save it as UTF-8"
        raise UsageError(f"{file}: {cause}") from error
    first, *others = [document for document in documents if document] or [Value(file, "", None)]
    if others:
        others[0].fail("a second YAML document starts here; remove the '---'")
    return first


def _check_spacing(file: Path, content: bytes) -> None:
    """Both look like spaces in an editor, and YAML's own complaint points elsewhere."""
    for number, line in enumerate(content.splitlines(), 1):
        if _FALSE_SPACE.match(line):
            raise UsageError(f"{file}, line {number}: a tab or no-break space; use plain spaces")


def _check_depth(file: Path, content: bytes) -> None:
    depth = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise UsageError(f"{file}: nested deeper than the limit of {MAX_DEPTH} levels")
