"""Loads `_pb2` modules from a protoc older than 3.19, which today's protobuf refuses.

Such a module holds its whole .proto file in serialized form, and that is all protobuf needs.
"""

import ast
import importlib.abc
import types
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from typing import Any


class OldProtos(importlib.abc.MetaPathFinder):
    """An import hook that loads `_pb2` modules from an old protoc, which today's protobuf refuses.

    It builds the message classes from the serialized descriptor in the module's source. Modules
    from protoc 3.19 or later are left to the usual import.
    """

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.endswith("_pb2") else None
        loader = spec and spec.loader
        if not (spec and isinstance(loader, SourceFileLoader)):
            return None
        if b"\nDESCRIPTOR = _descriptor.FileDescriptor(" not in loader.get_data(loader.path):
            return None
        spec.loader = _Loader(name, loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: types.ModuleType) -> None:
        from google.protobuf import descriptor_pool
        from google.protobuf.internal import builder

        namespace, statements = vars(module), ast.parse(self.get_data(self.path)).body
        count, serialized = next(
            (number, node.value)
            for number, statement in enumerate(statements)
            for node in ast.walk(statement)
            if isinstance(node, ast.keyword) and node.arg == "serialized_pb"
        )
        # What comes before it imports the files that this one depends on.
        exec(compile(ast.Module(statements[:count], []), self.path, "exec"), namespace)
        # The oldest generators wrote it as _b("text").
        (literal,) = (node for node in ast.walk(serialized) if isinstance(node, ast.Constant))
        content = (
            literal.value.encode("latin1") if isinstance(literal.value, str) else literal.value
        )
        pool: Any = descriptor_pool.Default()
        namespace["DESCRIPTOR"] = file = pool.AddSerializedFile(content)
        builder.BuildMessageAndEnumDescriptors(file, namespace)
        builder.BuildTopDescriptorsAndMessages(file, module.__name__, namespace)
