"""Reads YAML settings files, with errors that name the file, the line, the key and the cause.

Declare a file's shape as a `msgspec.Struct`, and call `load(file).convert(ThatStruct)`. msgspec
checks the types and limits, and fills in the defaults. This module adds what people who write YAML
by hand need: line numbers, keys and choices in any letter case, and a suggestion for a misspelt
key. Values come from the parse tree, so `node_name: 007` and `team: no` stay text.

Two conventions apply to the declarations:
- `tuple[tuple[str, X], ...]` is written as a mapping whose keys the user chooses.
- `Meta(extra={"parse": function})` turns a value's text into the value, or raises ValueError with
  the cause. `Meta(extra={"unique": True})` refuses a list in which an item is repeated.
"""

import difflib
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import msgspec
import yaml
from msgspec import inspect as schema

from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.model.text import printable

T = TypeVar("T")

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
_TAB_OR_NO_BREAK_SPACE = re.compile(rb" *\t\s*[^\s#]|(?: *-?|[^#:]*:)\xc2\xa0")
_NULL = "tag:yaml.org,2002:null"


class Value:
    """A value in a YAML file, with its key and line. It is false if it is missing or null."""

    def __init__(self, file: Path, key: str, node: yaml.Node | None) -> None:
        self._file, self._key = file, key
        self._node = None if node is None or node.tag == _NULL else node

    def __bool__(self) -> bool:
        return self._node is not None

    def __getitem__(self, key: str) -> "Value":
        """Return the value of a lower-case key in this mapping."""
        return self.entries(fold_case=True).get(key, self._child(key, None))

    def fail(self, cause: str) -> NoReturn:
        """Raise a UsageError that points at this value."""
        line = f", line {self._node.start_mark.line + 1}" if self._node else ""
        key = f"{self._key}: " if self._key else ""
        raise UsageError(printable(f"{self._file}{line}: {key}{cause}"))

    def convert(self, kind: type[T]) -> T:
        """Return this value as an instance of `kind`. Raises UsageError."""
        places: dict[str, Value] = {}
        plain = self._to_python(schema.type_info(kind), "$", places)
        try:
            return msgspec.convert(plain, kind)
        except msgspec.ValidationError as error:
            # For example: Expected `float` >= 1.0 - at `$.driver.release_seconds`
            cause, _, path = str(error).partition(" - at ")
            value = places.get(path.strip("`"), self)
            cause = re.sub("^Expected `float`", "expected a number", cause)
            cause = re.sub("^Expected `int`", "expected a whole number", cause)
            is_scalar = isinstance(value._node, yaml.ScalarNode)
            value.fail(f"{cause}, found {value.text()!r}" if is_scalar else cause)

    def plain(self) -> Any:
        """Return this value as PyYAML reads it, for settings that another program will check."""
        try:
            return self._node and yaml.SafeLoader("").construct_document(self._node)
        except (yaml.YAMLError, ValueError) as error:
            self.fail(f"not valid YAML: {error}")

    def text(self) -> str:
        if self._node is None:
            return ""
        if not isinstance(self._node, yaml.ScalarNode):
            self.fail("expected one value, not a list or a mapping")
        return str(self._node.value)

    def items(self) -> list["Value"]:
        if self._node is None:
            return []
        if not isinstance(self._node, yaml.SequenceNode):
            self.fail("expected a list, with '- ' before each item")
        return [Value(self._file, self._key, node) for node in self._node.value]

    def entries(self, fold_case: bool = False) -> dict[str, "Value"]:
        """Return a mapping with any keys. With `fold_case`, they are put in lower case."""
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
        """Return a mapping that may have only these keys. A key that is left out is false."""
        found = self.entries(fold_case=True)
        for name, value in found.items():
            if name not in keys:
                close = difflib.get_close_matches(name, keys, n=1, cutoff=0.75)
                guess = f" (did you mean {close[0]!r}?)" if close else ""
                value.fail(f"unsupported key{guess}; the keys here are {', '.join(keys)}")
        return {key: found.get(key, self._child(key, None)) for key in keys}

    def _to_python(self, kind: schema.Type, path: str, places: dict[str, "Value"]) -> Any:
        """Return this value in the spelling that msgspec expects for `kind`.

        `places` collects each value by the path that msgspec would give in an error.
        """
        places[path] = self
        match kind:
            case schema.StructType(fields=fields):
                types = {field.encode_name: field.type for field in fields}
                return {
                    key: value._to_python(types[key], f"{path}.{key}", places)
                    for key, value in self.section(types).items()
                    if value
                }
            case schema.VarTupleType(item_type=schema.TupleType(item_types=(_, value_type))):
                return [
                    (key, value._to_python(value_type, f"{path}[{index}][1]", places))
                    for index, (key, value) in enumerate(self.entries().items())
                ]
            case schema.VarTupleType(item_type=item_type):
                return [
                    item._to_python(item_type, f"{path}[{index}]", places)
                    for index, item in enumerate(self.items())
                ]
            case schema.UnionType(types=(optional_type, schema.NoneType())):
                return self._to_python(optional_type, path, places) if self.text() else None
            case schema.Metadata(extra={"unique": True}):
                items = self._to_python(kind.type, path, places)
                if repeated := [item for item, count in Counter(items).items() if count > 1]:
                    self.fail(f"{repeated[0]} is given twice")
                return items
            case schema.Metadata(extra={"parse": parse}):
                try:
                    return parse(self.text())
                except ValueError as error:
                    self.fail(str(error))
            case schema.CustomType(cls=cls) if cls is Path:
                return self._file.parent / self.text()  # a relative path starts at the file
            case schema.BoolType():
                return yaml.SafeLoader.bool_values[self._choice(yaml.SafeLoader.bool_values)]
            case schema.LiteralType(values=values):
                return self._choice([str(value) for value in values])
            case schema.IntType():
                return self._number(int)
            case schema.FloatType():
                return self._number(float)
        return self.text().strip()

    def _number(self, kind: type[float]) -> float:
        """Python reads spellings that msgspec does not, such as 1_000 and .5."""
        try:
            return kind(self.text())
        except ValueError:
            expected = "a whole number in digits" if kind is int else "a plain number"
            self.fail(f"expected {expected}, with no unit, found {self.text()!r}")

    def _choice(self, options: Collection[str]) -> str:
        for option in options:
            if option.lower() == self.text().strip().lower():
                return option
        self.fail(f"{self.text()!r} is not supported; use one of {', '.join(options)}")

    def _child(self, name: str, node: yaml.Node | None) -> "Value":
        return Value(self._file, f"{self._key}.{name}" if self._key else name, node)


def load(file: Path) -> Value:
    """Return the file's one YAML document. Raises UsageError."""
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
    """Refuse tabs and no-break spaces. They look like spaces, and PyYAML's error misleads."""
    for number, line in enumerate(content.splitlines(), 1):
        if _TAB_OR_NO_BREAK_SPACE.match(line):
            raise UsageError(f"{file}, line {number}: a tab or no-break space; use plain spaces")


def _check_depth(file: Path, content: bytes) -> None:
    depth = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise UsageError(f"{file}: nested deeper than the limit of {MAX_DEPTH} levels")
