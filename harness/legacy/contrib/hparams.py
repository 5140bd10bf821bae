"""`tf.contrib.training.HParams`: named values that keep the type they were first given."""

import json
import numbers
import re
from collections.abc import Mapping
from typing import Any

# name=value, name=[value,value] or name[index]=value
_ASSIGNMENT = re.compile(
    r"([A-Za-z][\w.]*)(?:\[\s*(\d+)\s*\])?\s*=\s*(?:\[([^\]]*)\]|([^,\[]*))(?:,\s*|$)"
)


class HParams:
    """A set of hyperparameters, which are read as attributes."""

    def __init__(self, hparam_def: None = None, model_structure: Any = None, **values: Any) -> None:
        if hparam_def is not None:
            raise ValueError("HParamDef protos are not available. Use parse_json.")
        # Subclasses, such as tensor2tensor's, read this: name -> (type, whether it is a list).
        self._hparam_types: dict[str, tuple[type, bool]] = {}
        self._model_structure = model_structure
        for name, value in values.items():
            self.add_hparam(name, value)

    def add_hparam(self, name: str, value: Any) -> None:
        if getattr(self, name, None) is not None:
            raise ValueError(f"The hyperparameter name {name!r} is taken.")
        is_list = isinstance(value, list | tuple)
        if is_list and not value:
            raise ValueError(f"The hyperparameter {name!r} is an empty list, which has no type.")
        self._hparam_types[name] = (type(value[0] if is_list else value), is_list)
        setattr(self, name, value)

    def set_hparam(self, name: str, value: Any) -> None:
        setattr(self, name, self._fitted(name, value))

    def del_hparam(self, name: str) -> None:
        if self._hparam_types.pop(name, None):
            delattr(self, name)

    def get(self, key: str, default: Any = None) -> Any:
        if key not in self:
            return default
        if default is not None:
            self._fitted(key, default)
        return getattr(self, key)

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._hparam_types}

    def override_from_dict(self, values_dict: Mapping[str, Any]) -> "HParams":
        for name, value in values_dict.items():
            self.set_hparam(name, value)
        return self

    def set_from_map(self, values_map: Mapping[str, Any]) -> "HParams":
        return self.override_from_dict(values_map)

    def parse(self, values: str) -> "HParams":
        """Takes text such as `rate=0.1,sizes=[64,32]`."""
        found: dict[str, Any] = {}
        while values:
            if not (match := _ASSIGNMENT.match(values)):
                raise ValueError(f"Cannot read {values!r} as name=value.")
            (name, index, several, one), values = match.groups(), values[match.end() :]
            if name not in self:
                raise ValueError(f"Unknown hyperparameter {name!r}.")
            if index is not None:
                raise ValueError(f"Give all of {name!r}, as {name}=[1,2], and not one element.")
            if name in found:
                raise ValueError(f"The hyperparameter {name!r} is given twice.")
            if several is None:
                found[name] = self._parsed(name, one)
            else:
                found[name] = [self._parsed(name, w) for w in re.findall("[^ ,]+", several)]
        return self.override_from_dict(found)

    def parse_json(self, values_json: str) -> "HParams":
        return self.override_from_dict(json.loads(values_json))

    def to_json(self, indent: Any = None, separators: Any = None, sort_keys: bool = False) -> str:
        return json.dumps(self.values(), indent=indent, separators=separators, sort_keys=sort_keys)

    def get_model_structure(self) -> Any:
        return self._model_structure

    def set_model_structure(self, model_structure: Any) -> None:
        self._model_structure = model_structure

    def __contains__(self, key: str) -> bool:
        return key in self._hparam_types

    def __str__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self.values().items())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({sorted(self.values().items())})"

    def _parsed(self, name: str, text: str) -> Any:
        kind = self._hparam_types[name][0]
        try:
            if kind is bool:
                return text in ("true", "True") or (
                    text not in ("false", "False") and int(text) != 0
                )
            return kind(text)
        except (TypeError, ValueError):
            raise ValueError(f"The hyperparameter {name!r} is {kind.__name__}: {text!r}.") from None

    def _fitted(self, name: str, value: Any) -> Any:
        kind, is_list = self._hparam_types[name]
        if isinstance(value, list) != is_list:
            wanted = "a list" if is_list else "one value"
            raise ValueError(f"The hyperparameter {name!r} takes {wanted}, not {value!r}.")
        return [_cast(name, kind, v) for v in value] if is_list else _cast(name, kind, value)


def _cast(name: str, kind: type, value: Any) -> Any:
    if kind in (type(None), type(value)):
        return value
    families: tuple[Any, ...] = (str | bytes, bool, numbers.Integral, numbers.Number)
    family = next((family for family in families if issubclass(kind, family)), object)
    if not isinstance(value, family) or isinstance(value, bool):
        raise ValueError(f"The hyperparameter {name!r} is {kind.__name__}, and {value!r} is not.")
    return kind(value)
