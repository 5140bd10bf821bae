"""Parses protobuf text format against a schema that is declared as nested dictionaries."""

import itertools
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from harness.errors import InputError

log = logging.getLogger(__name__)

MAX_BYTES = 1 << 24
MAX_DEPTH = 32
_Field = descriptor_pb2.FieldDescriptorProto
_TYPES = {
    bool: _Field.TYPE_BOOL,
    int: _Field.TYPE_INT32,
    float: _Field.TYPE_DOUBLE,
    str: _Field.TYPE_STRING,
}


def message_class(name: str, schema: Mapping[str, Any]) -> Any:
    """Returns a new protobuf message class, so that no compiled .proto file is needed.

    Args:
        name: The name of the message type.
        schema: The fields by name. A value is the default of a scalar field, a dictionary for a
            nested message, or a tuple of an enum's names with the default first. A list that holds
            one of those declares a repeated field.
    """
    file = descriptor_pb2.FileDescriptorProto(name=f"{name}.proto")
    _declare(file.message_type.add(name=name), schema)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def _declare(message: Any, schema: Mapping[str, Any]) -> None:
    for number, (name, value) in enumerate(schema.items(), 1):
        is_repeated, kind = isinstance(value, list), name.title().replace("_", "")
        label = _Field.LABEL_REPEATED if is_repeated else _Field.LABEL_OPTIONAL
        field = message.field.add(name=name, number=number, label=label)
        value = value[0] if is_repeated else value
        if isinstance(value, dict):
            field.type, field.type_name = _Field.TYPE_MESSAGE, kind
            _declare(message.nested_type.add(name=kind), value)
        elif isinstance(value, tuple):
            field.type, field.type_name = _Field.TYPE_ENUM, kind
            message.enum_type.add(
                name=kind, value=[{"name": x, "number": n} for n, x in enumerate(value)]
            )
        else:
            field.type = _TYPES[type(value)]
            if not is_repeated:
                field.default_value = str(value).lower() if isinstance(value, bool) else str(value)


def choice(message: Any, name: str) -> str:
    """Returns the name of the value that the enum field `name` has in `message`."""
    return str(
        message.DESCRIPTOR.fields_by_name[name].enum_type.values[getattr(message, name)].name
    )


@dataclass(frozen=True)
class Source:
    """Text in protobuf text format, and the name (`where`) that error messages give it."""

    text: str
    where: str

    def merge_into(self, message: Any) -> list[tuple[str, int]]:
        """Parses the text into `message`, skipping fields that the message does not have.

        Returns the dotted path and line number of every field in the text, including the skipped
        ones.

        Text that cannot be parsed raises `InputError`.
        """
        fields = list(self._fields())
        try:
            try:
                text_format.Parse(self.text, type(message)(), allow_unknown_field=True)
            except text_format.ParseError as error:
                if "should not have multiple" not in str(error):
                    raise
                warning = "%s, line %s sets a field again. The last value is used."
                log.warning(warning, self.where, error.GetLine())
            text_format.Merge(self.text, message, allow_unknown_field=True)
        except (text_format.ParseError, UnicodeError) as error:
            raise self._explained(error) from None
        return fields

    def _explained(self, error: Exception) -> InputError:
        place = re.match(r"(\d+):\d+ : (?:'.*?': )?", str(error), re.DOTALL)
        cause = str(error)[place.end() if place else 0 :].strip()[:200].rstrip(".")
        line = f", line {place[1]}" if place else ""
        return InputError(f"{self.where}{line}: {cause}. Correct the protobuf text there.")

    def _fields(self) -> Iterator[tuple[str, int]]:
        """Yields the dotted path and line number of each field in the text, known or not.

        Error messages need the line numbers, and protobuf's parser does not keep them.
        """
        parents: list[str] = []
        name = ""
        for (token, line), (following, _) in itertools.pairwise([*self._tokens(), ("", 0)]):
            if token in ("{", "<"):
                parents.append(name)
                if len(parents) > MAX_DEPTH:
                    raise InputError(
                        f"{self.where} nests deeper than {MAX_DEPTH} levels. Check it for missing "
                        "closing braces."
                    )
            elif token in ("}", ">"):
                name = parents.pop() if parents else ""
            elif token.isidentifier() and following in (":", "{", "<"):
                name = token
                yield ".".join([*parents, name]), line

    def _tokens(self) -> Iterator[tuple[str, int]]:
        for number, line in enumerate(self.text.split("\n"), 1):
            tokens = text_format.Tokenizer([line])
            while not tokens.AtEnd():
                yield tokens.token, number
                tokens.NextToken()
