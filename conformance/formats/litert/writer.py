"""Writing a modified .tflite model, preserving all other data of its source file."""

import bisect
import copy
import io
import shutil
import zipfile
from pathlib import Path
from typing import IO
from weakref import WeakKeyDictionary

from conformance.errors import UnsupportedError
from conformance.formats.litert.flatbuffer import (
    PARSE_ERRORS,
    Flatbuffer,
    list_tensor_indices,
    schema,
    serialize_flatbuffer,
)
from conformance.formats.litert.source_file import SourceFile, inline_appended_data

_BUFFER_ALIGNMENT = 64
_MAX_PADDING_BYTES = 64
_trailer_offsets: WeakKeyDictionary[SourceFile, tuple[int, int]] = WeakKeyDictionary()


def write_flatbuffer(model: Flatbuffer, path: Path, *, keeps_trailer: bool = True) -> None:
    """Write a model from `read_flatbuffer`, with its weight files.

    With `keeps_trailer`, also copy the data and the archive that follow the source's model.
    """
    source: SourceFile = model.source
    trailer_offset = archive_offset = len(source.data)
    if keeps_trailer:
        if source not in _trailer_offsets:
            _trailer_offsets[source] = _find_trailer_offsets(source.data)
        trailer_offset, archive_offset = _trailer_offsets[source]
    # The path may be that of the source, whose weights can be memory-mapped.
    content = io.BytesIO()
    _write_model(_restore_buffer_layout(model), content)
    content.write(source.data[trailer_offset:archive_offset])
    if archive_offset < len(source.data):
        _copy_archive(source, content)
    path.write_bytes(content.getbuffer())
    for name, file in source.external_files.items():
        if file != source.path and path.parent != source.path.parent:
            (path.parent / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, path.parent / name)


def _restore_buffer_layout(model: Flatbuffer) -> Flatbuffer:
    """Return a copy with its external buffers external again, and its unused buffers emptied."""
    has_external_buffers = bool(model.source.external_ids)
    shared_buffers = {id(buffer): buffer for buffer in model.buffers}
    flatbuffer = copy.deepcopy(model, shared_buffers) if has_external_buffers else copy.copy(model)
    used_buffers = {entry.buffer for entry in flatbuffer.metadata or ()} | set(
        list_tensor_indices(flatbuffer.metadataBuffer)
    )
    for subgraph in flatbuffer.subgraphs:
        for tensor in subgraph.tensors or ():
            if external_id := flatbuffer.source.external_ids.get(tensor.buffer):
                tensor.buffer = 0
                tensor.externalBuffer = external_id
            used_buffers.add(tensor.buffer)
    flatbuffer.buffers = [
        buffer if index in used_buffers else schema.BufferT()
        for index, buffer in enumerate(flatbuffer.buffers)
    ]
    return flatbuffer


def _write_model(flatbuffer: Flatbuffer, file: IO[bytes]) -> None:
    """Write the flatbuffer, and after it the buffers that the source stored there."""
    appended = {}
    for index in sorted(flatbuffer.source.appended_buffers):
        if (data := flatbuffer.buffers[index].data) is not None:
            appended[index] = data
            # A field that is zero is omitted, so the placeholder offset is 1.
            flatbuffer.buffers[index] = schema.BufferT(None, 1, len(data))
    offset = len(serialize_flatbuffer(flatbuffer)) if appended else 0
    for index, data in appended.items():
        flatbuffer.buffers[index].offset = offset + -offset % _BUFFER_ALIGNMENT
        offset = flatbuffer.buffers[index].offset + len(data)
    file.write(serialize_flatbuffer(flatbuffer))
    for index, data in appended.items():
        file.write(bytes(flatbuffer.buffers[index].offset - file.tell()))
        file.write(data.data)


def _copy_archive(source: SourceFile, file: IO[bytes]) -> None:
    """Append the source's zip entry by entry, since its offsets count from the file's start."""
    try:
        with (
            zipfile.ZipFile(io.BytesIO(source.data)) as source_archive,
            zipfile.ZipFile(file, "w") as target_archive,
        ):
            target_archive.comment = source_archive.comment
            for entry in source_archive.infolist():
                target_archive.writestr(copy.copy(entry), source_archive.read(entry))
    except (zipfile.BadZipFile, NotImplementedError, RuntimeError) as error:
        message = f"the zip archive appended to {source.path} cannot be copied: {error}"
        raise UnsupportedError(message) from None


def _find_trailer_offsets(data: bytes) -> tuple[int, int]:
    """Return the offsets of the bytes that follow the model, and of the zip among them.

    A flatbuffer does not record its size. It ends with the shortest prefix that parses identically.
    """
    structure = _parse_structure(memoryview(data))

    def is_complete(size: int) -> bool:
        return _parse_structure(memoryview(data)[:size]) == structure

    archive_offset = _find_archive_offset(data)
    # A zip can also be the content of a buffer.
    if archive_offset < len(data) and not is_complete(archive_offset):
        archive_offset = len(data)
    tail = data[max(0, archive_offset - _MAX_PADDING_BYTES) : archive_offset]
    padding_size = len(tail) - len(tail.rstrip(b"\0"))
    if not is_complete(archive_offset - padding_size - 1):
        return archive_offset, archive_offset
    return bisect.bisect_left(range(archive_offset), True, key=is_complete), archive_offset


def _find_archive_offset(data: bytes) -> int:
    """Return the offset of a zip at the end of `data`, or its length if there is none."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return min((entry.header_offset for entry in archive.infolist()), default=len(data))
    except zipfile.BadZipFile:
        return len(data)


def _parse_structure(data: memoryview) -> bytes | None:
    """Return the model packed without its buffers, or None if `data` is truncated."""
    try:
        flatbuffer = schema.ModelT.InitFromPackedBuf(data, 0)
        inline_appended_data(flatbuffer, data)
    except PARSE_ERRORS:
        return None
    flatbuffer.buffers = None
    return serialize_flatbuffer(flatbuffer)
