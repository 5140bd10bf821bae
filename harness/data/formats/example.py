"""Encodes and decodes `tf.train.Example` messages without importing TensorFlow."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

_DESCRIPTOR = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes"
  field { name: "value" number: 1 type: TYPE_BYTES label: LABEL_REPEATED } }
message_type { name: "Floats"
  field { name: "value" number: 1 type: TYPE_FLOAT label: LABEL_REPEATED } }
message_type { name: "Integers"
  field { name: "value" number: 1 type: TYPE_INT64 label: LABEL_REPEATED } }
message_type { name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type: TYPE_MESSAGE type_name: ".Bytes" oneof_index: 0 }
  field { name: "float_list" number: 2 type: TYPE_MESSAGE type_name: ".Floats" oneof_index: 0 }
  field { name: "int64_list" number: 3 type: TYPE_MESSAGE type_name: ".Integers" oneof_index: 0 }
}
message_type { name: "Features"
  nested_type { name: "FeatureEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".Feature" } }
  field { name: "feature" number: 1 type: TYPE_MESSAGE label: LABEL_REPEATED
          type_name: ".Features.FeatureEntry" } }
message_type { name: "Example"
  field { name: "features" number: 1 type: TYPE_MESSAGE type_name: ".Features" } }
"""

_pool = descriptor_pool.DescriptorPool()
_pool.Add(text_format.Parse(_DESCRIPTOR, descriptor_pb2.FileDescriptorProto()))
Example: Any = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Example"))


def encode(
    integers: Mapping[str, Sequence[int]],
    floats: Mapping[str, Sequence[float]],
    strings: Mapping[str, bytes | Sequence[bytes]] | None = None,
    beside: bytes = b"",
) -> bytes:
    """Returns a serialized `tf.train.Example`.

    Args:
        integers: The int64 features, by name.
        floats: The float features, by name.
        strings: The bytes features, by name. Each is one byte string or a list of them.
        beside: A serialized example whose features are included too.
    """
    example = Example.FromString(beside)
    features = example.features.feature
    for name, values in integers.items():
        features[name].int64_list.value.extend(values)
    for name, numbers in floats.items():
        features[name].float_list.value.extend(numbers)
    for name, string in (strings or {}).items():
        features[name].bytes_list.value.extend([string] if isinstance(string, bytes) else string)
    payload: bytes = example.SerializeToString(deterministic=True)
    return payload


def decode(payload: bytes) -> dict[str, tuple[str, list[Any]]]:
    """Returns the type ("int64", "float" or "bytes") and values of each feature of an Example.

    Raises:
        DecodeError: If `payload` is not a serialized `tf.train.Example`.
    """
    return {
        name: (kind.removesuffix("_list"), getattr(feature, kind).value[:])
        for name, feature in Example.FromString(payload).features.feature.items()
        if (kind := feature.WhichOneof("kind"))
    }
