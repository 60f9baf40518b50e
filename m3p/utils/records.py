"""Typed JSON files: manifests, model configs and checkpoint states."""

import hashlib
import json
import reprlib
from inspect import signature
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from m3p.utils.errors import UserError
from m3p.utils.files import write_text

T = TypeVar("T")


def describe(error: ValidationError) -> str:
    """The first few errors, each as `key: what is wrong`."""
    problems = []
    for problem in error.errors()[:3]:
        key, message = ".".join(map(str, problem["loc"])), problem["msg"][0].lower() + problem["msg"][1:]
        if problem["type"] == "value_error" or not key:
            problems.append(message.removeprefix("value error, "))
        elif problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            problems.append(f"{key}: there is no such key")
        elif problem["type"] == "missing":
            problems.append(f"{key}: it is missing")
        else:
            problems.append(f"{key}={reprlib.repr(problem['input'])}: {message}")
    return "; ".join(problems)


def added_later() -> Any:
    """The default of a field that older files lack: None, and then not written, so their digests stay as they were."""
    return Field(default=None, exclude_if=lambda value: value is None)


class Record(BaseModel):
    """An immutable, validated value that is stored as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def digest(self) -> str:
        """A short checksum of the content, by which a run pins the data that it uses."""
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:16]


class Stored(Record):
    """A record with a file of its own. A subclass gives `format` and `version` their values."""

    format: str
    version: int

    def write(self, path: Path) -> None:
        write_record(self, path)

    @classmethod
    def read(cls, path: Path) -> Self:
        return read_record(cls, path)


def same_content(old: object, new: object) -> bool:
    """Whether two records agree, apart from their versions and the `added_later` fields that `old` lacks."""
    if isinstance(old, Record) and isinstance(new, Record):
        absent = {name for name, value in old if value is None} - old.model_fields_set
        return all(same_content(value, getattr(new, name)) for name, value in old if name not in {"version", *absent})
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(same_content(old[key], new[key]) for key in old)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(same_content, old, new))
    return old == new


def record_text(record: object) -> str:
    return TypeAdapter(type(record)).dump_json(record, indent=1).decode() + "\n"


def write_record(record: object, path: Path) -> None:
    write_text(path, record_text(record))


def read_record(kind: type[T], path: Path) -> T:
    """Read a `Stored`, or a dataclass with `format` and `version` fields, of the current version or an older one."""
    name, version = (signature(kind).parameters[field].default for field in ("format", "version"))
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(f"{path} is missing, so {path.parent} is not a complete {name} folder.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged: {error}.") from None
    if not isinstance(content, dict) or content.get("format") != name:
        raise UserError(f"{path} is not an {name} file.")
    if content.get("version") not in range(1, version + 1):
        raise NewerFormatError(
            f"{path} has {name} version {content.get('version')!r}, and this m3p reads up to {version}. Upgrade m3p."
        )
    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError as error:
        raise UserError(f"{path} is damaged: {describe(error)}.") from None


class NewerFormatError(UserError):
    """The file is valid, but a later release wrote it."""
