"""The protocol's protobuf messages, as far as the service uses them.

Names and numbers follow the KServe Authors' `open_inference_grpc.proto` (Apache 2.0), at
https://github.com/kserve/open-inference-protocol. `double_param` and `uint64_param` follow Triton.

The classes are made at import, so they suit whichever protobuf is installed. They have a pool of
their own, since tritonclient puts the same names into the default one.
"""

from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.message_factory import GetMessages

SERVICE = "inference.GRPCInferenceService"

# On the wire, a map is a list of entries.
_PARAMETERS = "Parameter[] parameters = 4"
_TENSOR = ("string name = 1", "string datatype = 2", "int64[] shape = 3")
_MODEL = ("string name = 1", "string version = 2")
_INFERENCE = ("string model_name = 1", "string model_version = 2", "string id = 3", _PARAMETERS)
_FIELDS = {
    "ServerLiveResponse": ("bool live = 1",),
    "ServerReadyResponse": ("bool ready = 1",),
    "ServerMetadataResponse": (*_MODEL, "string[] extensions = 3"),
    "ModelRequest": _MODEL,
    "ModelReadyResponse": ("bool ready = 1",),
    "ModelMetadataResponse": (
        "string name = 1",
        "string[] versions = 2",
        "string platform = 3",
        "Tensor[] inputs = 4",
        "Tensor[] outputs = 5",
    ),
    "ModelInferRequest": (
        *_INFERENCE,
        "Tensor[] inputs = 5",
        "RequestedOutput[] outputs = 6",
        "bytes[] raw_input_contents = 7",
    ),
    "ModelInferResponse": (*_INFERENCE, "Tensor[] outputs = 5", "bytes[] raw_output_contents = 6"),
    "Tensor": (*_TENSOR, _PARAMETERS, "Contents contents = 5"),
    "Contents": ("bytes[] bytes_contents = 8",),
    "RequestedOutput": ("string name = 1", "Parameter[] parameters = 2"),
    "Parameter": ("string key = 1", "Value value = 2"),
    "Value": (
        "bool bool_param = 1",
        "int64 int64_param = 2",
        "string string_param = 3",
        "double double_param = 4",
        "uint64 uint64_param = 5",
    ),
}


def _file() -> FileDescriptorProto:
    file = FileDescriptorProto(name="inference.proto", syntax="proto3")
    for message_name, declarations in _FIELDS.items():
        message = file.message_type.add(name=message_name)
        for declaration in declarations:
            kind, name, _, number = declaration.split()
            label = "LABEL_REPEATED" if kind.endswith("[]") else "LABEL_OPTIONAL"
            field = message.field.add(name=name, number=int(number), label=label)
            if (kind := kind.removesuffix("[]")) in _FIELDS:
                field.type, field.type_name = FieldDescriptorProto.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
        if message_name == "Value":  # Outside a oneof, false and 0 would not be sent.
            message.oneof_decl.add(name="choice")
            for field in message.field:
                field.oneof_index = 0
    return file


MESSAGES: dict[str, Any] = GetMessages([_file()])
"""The classes, by name."""
