"""The data of a .tflite model that is stored outside its flatbuffer."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from conformance.errors import UsageError
from conformance.io.access import check_file, resolve_model_file
from conformance.io.limits import guard_memory


@dataclass(eq=False)
class SourceFile:
    """The file from which a model was read, and where its data was stored. Copies share it."""

    path: Path
    data: bytes = field(repr=False)
    # The indices of the buffers that were stored after the flatbuffer.
    appended_buffers: set[int] = field(default_factory=set)
    # The id of the external buffer that each of these buffers was mapped from.
    external_ids: dict[int, int] = field(default_factory=dict)
    external_files: dict[str, Path] = field(default_factory=dict)
    # The signature to which rewrites are confined. None selects the default one.
    signature: str | None = None

    def __deepcopy__(self, memo: object) -> "SourceFile":
        return self


def inline_appended_data(flatbuffer: Any, data: bytes | memoryview) -> set[int]:
    """Load the buffers and custom options that follow the flatbuffer, as in a model over 2 GiB.

    Return the indices of those buffers.
    """
    buffer_indices = set()
    for index, buffer in enumerate(flatbuffer.buffers or ()):
        # The offsets 0 and 1 both mean that the data is inline.
        if buffer.offset > 1:
            buffer.data = np.frombuffer(data, np.uint8, buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0
            buffer_indices.add(index)
    for subgraph in flatbuffer.subgraphs or ():
        for operator in subgraph.operators or ():
            if (offset := operator.largeCustomOptionsOffset) > 1:
                size = operator.largeCustomOptionsSize
                operator.customOptions = np.frombuffer(data, np.uint8, size, offset)
                operator.largeCustomOptionsOffset = operator.largeCustomOptionsSize = 0
    return buffer_indices


def map_external_buffers(flatbuffer: Any, source: SourceFile) -> None:
    """Give each tensor with an `externalBuffer` an ordinary buffer, mapped from its file."""
    # The schema of an older release lacks these fields.
    entries = {entry.id: entry for entry in getattr(flatbuffer, "externalBuffers", None) or ()}
    mappings: dict[str, Any] = {}
    for subgraph in flatbuffer.subgraphs or ():
        for tensor in subgraph.tensors or ():
            if not getattr(tensor, "externalBuffer", 0):
                continue
            entry = entries[tensor.externalBuffer]
            name = flatbuffer.externalBufferGroups[entry.group].name.decode()
            if name not in mappings:
                source.external_files[name] = resolve_model_file(source.path, name)
                mappings[name] = _map_file(source.external_files[name])
            end_offset = entry.offset + entry.length
            if len(mappings[name]) < end_offset:
                raise UsageError(
                    f"{source.external_files[name]} has {len(mappings[name]):,} bytes, but "
                    f"{source.path.name} needs {end_offset:,}. Convert or copy the model again."
                )
            tensor.buffer = len(flatbuffer.buffers)
            tensor.externalBuffer = 0
            flatbuffer.buffers.append(schema.BufferT(mappings[name][entry.offset : end_offset]))
            # Offsets into the model's own file would not survive a rewrite.
            if source.external_files[name] == source.path:
                source.appended_buffers.add(tensor.buffer)
            else:
                source.external_ids[tensor.buffer] = entry.id


def _map_file(path: Path) -> Any:
    if not check_file(path):
        return np.empty(0, np.uint8)
    with guard_memory(path):
        return np.asarray(np.memmap(path, np.uint8, "r"))
