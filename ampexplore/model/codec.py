"""Turns the model's dataclasses into JSON's types and back, by their type hints."""

from __future__ import annotations

import dataclasses
import math
import types
import typing
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, Literal, NamedTuple, Union

from .graph import Call, Scope, Value
from .recording import Recording

# Objects that many others point to are written once, and referred to by position.
# An entry refers only to earlier entries and earlier tables, so no file can hold a cycle.
TABLES: dict[type, str] = {Scope: "scopes", Call: "calls", Value: "values"}
REQUIRED = object()

_REBUILT = {(Recording, "by_id")}
_NOT_JSON = ("inf", "-inf", "nan")

Convert = Callable[[Any], Any]


class Mismatch(ValueError):
    """Data that does not fit its type. `path` leads to it."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem, self.path = problem, ""

    def __str__(self) -> str:
        return f"{self.path.lstrip('.') or 'the top level'} {self.problem}"


class Field(NamedTuple):
    name: str
    hint: Any
    default: Any


def is_record(hint: Any) -> bool:
    return isinstance(hint, type) and (dataclasses.is_dataclass(hint) or hasattr(hint, "_fields"))


@cache
def fields_of(record: Any) -> list[Field]:
    """The saved fields of a dataclass or NamedTuple."""
    hints = typing.get_type_hints(record)
    if not dataclasses.is_dataclass(record):
        return [Field(name, hints[name], record._field_defaults.get(name, REQUIRED)) for name in record._fields]
    saved = (field for field in dataclasses.fields(record) if field.init and (record, field.name) not in _REBUILT)
    return [Field(field.name, hints[field.name], _default(field)) for field in saved]


def encode(recording: Recording) -> dict[str, Any]:
    encoder = _Encoder()
    body = encoder.converter(Recording)(recording)
    return {**{name: encoder.tables[kind] for kind, name in TABLES.items()}, "recording": body}


def decode(data: Any) -> Recording:
    """Absent fields take their defaults, and unknown ones are ignored."""
    decoder = _Decoder()
    _expect(data, dict, "an object")
    for kind, name in TABLES.items():
        _at(name, partial(decoder.fill_table, kind), data.get(name, []))
    recording: Recording = _at("recording", decoder.converter(Recording), data.get("recording"))
    for stage in list(recording.stages.values()):
        recording.add(stage)
    return recording


class _Walker:
    """Builds one function for each type, so that hints are read once and not once a node."""

    def __init__(self) -> None:
        self.tables: dict[type, list[Any]] = {kind: [] for kind in TABLES}
        self._converters: dict[Any, Convert] = {}

    def converter(self, hint: Any) -> Convert:
        if hint not in self._converters:
            self._converters[hint] = lambda data: self._converters[hint](data)  # For types that hold themselves.
            self._converters[hint] = self._build(hint)
        return self._converters[hint]

    def _build(self, hint: Any) -> Convert:
        origin, parts = typing.get_origin(hint), typing.get_args(hint)
        if hint in TABLES:
            return self._reference(hint)
        if is_record(hint):
            return self._record(hint)
        if origin in (Union, types.UnionType):
            return _either([self.converter(part) for part in parts if part is not types.NoneType], parts)
        if origin is Literal:
            return lambda data: data if data in parts else _refuse(data, f"one of {', '.join(map(repr, parts))}")
        if origin is list or (origin is tuple and parts[-1] is ...):
            return _sequence(self.converter(parts[0]), origin)
        if origin is tuple:
            return _fixed([self.converter(part) for part in parts])
        if origin is dict and parts[0] in (str, int):
            return _mapping(parts[0], self.converter(parts[1]))
        if hint is float:
            return self._float
        if hint in (str, int, bool):
            return self._plain(hint)
        raise TypeError(f"A field of type {hint} cannot be saved.")

    def _reference(self, kind: type) -> Convert:
        raise NotImplementedError

    def _record(self, kind: type) -> Convert:
        raise NotImplementedError

    def _float(self, data: Any) -> Any:
        raise NotImplementedError

    def _plain(self, kind: type) -> Convert:
        raise NotImplementedError


class _Encoder(_Walker):
    def _reference(self, kind: type) -> Convert:
        write, table = self._record(kind), self.tables[kind]
        positions: dict[int, int] = {}

        def refer(thing: Any) -> int:
            if id(thing) not in positions:
                table.append(write(thing))
                positions[id(thing)] = len(table) - 1
            return positions[id(thing)]

        return refer

    def _record(self, kind: type) -> Convert:
        plan = [(name, self.converter(hint), default) for name, hint, default in fields_of(kind)]

        def write(thing: Any) -> dict[str, Any]:
            _expect(thing, kind, f"a {kind.__name__}")
            return {
                name: _at(name, convert, item)
                for name, convert, default in plan
                if (item := getattr(thing, name)) is not default and item != default
            }

        return write

    def _float(self, data: Any) -> Any:
        _expect(data, (int, float), "a number")
        return data if math.isfinite(data) else str(float(data))

    def _plain(self, kind: type) -> Convert:
        return lambda data: kind(_expect(data, kind, f"of type {kind.__name__}"))


class _Decoder(_Walker):
    def fill_table(self, kind: type, rows: Any) -> None:
        read = self._record(kind)
        for index, row in enumerate(_expect(rows, list, "a list")):
            self.tables[kind].append(_at(index, read, row))

    def _reference(self, kind: type) -> Convert:
        table = self.tables[kind]

        def look_up(index: Any) -> Any:
            if type(index) is not int or not 0 <= index < len(table):
                _refuse(index, f"the position of an earlier entry of {TABLES[kind]}")
            return table[index]

        return look_up

    def _record(self, kind: type) -> Convert:
        plan = {name: self.converter(hint) for name, hint, _ in fields_of(kind)}
        required = {name for name, _, default in fields_of(kind) if default is REQUIRED}

        def read(data: Any) -> Any:
            if missing := required.difference(_expect(data, dict, "an object")):
                raise Mismatch(f"lacks {min(missing)!r}")
            return kind(**{name: _at(name, plan[name], item) for name, item in data.items() if name in plan})

        return read

    def _float(self, data: Any) -> Any:
        if data in _NOT_JSON:
            return float(data)
        return data if type(data) in (int, float) else _refuse(data, "a number")

    def _plain(self, kind: type) -> Convert:
        return lambda data: data if type(data) is kind else _refuse(data, f"of type {kind.__name__}")


def _default(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return REQUIRED if field.default is dataclasses.MISSING else field.default


def _either(options: list[Convert], hints: Iterable[Any]) -> Convert:
    optional = types.NoneType in hints

    def convert(data: Any) -> Any:
        if data is None and optional:
            return None
        for option in options[:-1]:
            try:
                return option(data)
            except Mismatch:
                continue
        return options[-1](data)

    return convert


def _sequence(convert: Convert, container: type) -> Convert:
    return lambda data: container(
        [_at(index, convert, item) for index, item in enumerate(_expect(data, (list, tuple), "a list"))]
    )


def _fixed(converters: list[Convert]) -> Convert:
    def convert(data: Any) -> tuple[Any, ...]:
        if len(_expect(data, (list, tuple), "a list")) != len(converters):
            _refuse(data, f"a list of {len(converters)}")
        return tuple(_at(index, converters[index], item) for index, item in enumerate(data))

    return convert


def _mapping(kind: type, convert: Convert) -> Convert:
    def key_of(key: Any) -> Any:
        try:
            return kind(key)  # JSON writes every key as a string.
        except ValueError:
            _refuse(key, "keyed by whole numbers")

    return lambda data: {key_of(k): _at(k, convert, item) for k, item in _expect(data, dict, "an object").items()}


def _at(step: str | int, convert: Convert, data: Any) -> Any:
    try:
        return convert(data)
    except Mismatch as mismatch:
        mismatch.path = (f"[{step}]" if isinstance(step, int) else f".{step}") + mismatch.path
        raise


def _expect(data: Any, kinds: type | tuple[type, ...], wanted: str) -> Any:
    return data if isinstance(data, kinds) else _refuse(data, wanted)


def _refuse(data: Any, wanted: str) -> typing.NoReturn:
    shown = f"a {type(data).__name__}" if isinstance(data, (list, dict)) else repr(data)[:60]
    raise Mismatch(f"should be {wanted}, not {shown}")
