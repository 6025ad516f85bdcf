"""Streaming access to safetensors files. The library's own serializer needs every tensor in memory."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

import safetensors.torch
import torch
from torch import Tensor

from vrec.tensors import Tensors

CHUNK_BYTES = 16 * 2**20
_LENGTH_BYTES = 8  # A file starts with the length of its JSON header.
# In the order in which the library lays out tensors, which keeps each aligned to its element size.
_DTYPE_NAMES = {
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float64: "F64",
    torch.complex64: "C64",
    torch.float32: "F32",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}


@dataclass(frozen=True)
class ChunkedTensor:
    """A tensor that is never in memory at once. `chunks` yields its elements in row-major order."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    chunks: Iterable[Tensor]


type TensorSources = Mapping[str, Tensor | ChunkedTensor]


def sort_by_file_order(tensors: TensorSources) -> list[str]:
    """Return the names in the order in which `serialize_tensors` consumes the tensors."""
    dtypes = list(_DTYPE_NAMES)
    return sorted(tensors, key=lambda name: (dtypes.index(tensors[name].dtype), name))


def serialize_tensors(tensors: TensorSources, metadata: dict[str, str] | None = None) -> Iterator[memoryview]:
    """Yield the bytes of `safetensors.torch.save`, copying at most `CHUNK_BYTES` of a tensor at a time.

    The tensors may be on any device, memory-mapped or non-contiguous.
    """
    names, offset = sort_by_file_order(tensors), 0
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    for name in names:
        dtype, shape = tensors[name].dtype, tensors[name].shape
        end = offset + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [offset, end]}
        offset = end
    encoded = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    encoded += b" " * (-len(encoded) % 8)
    yield memoryview(len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded)

    for name in names:
        source, element_count = tensors[name], 0
        for part in [source] if isinstance(source, Tensor) else source.chunks:
            if part.dtype != source.dtype:
                raise ValueError(f"Tensor {name!r} has dtype {source.dtype}, but a chunk has {part.dtype}.")
            element_count += part.numel()
            for chunk in split_into_chunks(part.detach()):
                yield _view_bytes(chunk.cpu().contiguous())
        if element_count != math.prod(source.shape):
            raise ValueError(
                f"Tensor {name!r} has shape {source.shape}, but its chunks have {element_count} elements."
            )


def split_into_chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Yield non-empty views of at most `CHUNK_BYTES` that cover `tensor` in row-major order."""
    if tensor.nbytes <= CHUNK_BYTES:
        if tensor.numel():
            yield tensor
    elif rows_per_chunk := CHUNK_BYTES // tensor[0].nbytes:
        yield from tensor.split(rows_per_chunk)
    else:
        for row in tensor:
            yield from split_into_chunks(row)


def read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    """Yield the contents of `file` from its start."""
    file.seek(0)
    while chunk := file.read(CHUNK_BYTES):
        yield chunk


def map_tensors(file: IO[bytes]) -> Tensors:
    """Memory-map a local file, copy-on-write. The tensors stay valid after it is closed or unlinked."""
    return safetensors.torch.load_file(f"/dev/fd/{file.fileno()}")


class TensorFileReader:
    """Reads ranges of tensors from a local or remote file. Unlike a mapping, it keeps no page resident."""

    def __init__(self, file: Any) -> None:
        """Parse the header of the seekable `file`. Raises `ValueError` if the file is corrupt."""
        self._file, file_size = file, file.seek(0, 2)
        file.seek(0)
        header_size = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        self._data_offset = _LENGTH_BYTES + header_size
        if self._data_offset > file_size:
            raise ValueError(f"the header needs {self._data_offset} bytes, but the file has {file_size}")
        self._entries = json.loads(file.read(header_size))
        self.metadata: dict[str, str] = self._entries.pop("__metadata__", {})
        data_size = max((entry["data_offsets"][1] for entry in self._entries.values()), default=0)
        if (expected_size := self._data_offset + data_size) != file_size:
            raise ValueError(f"expected {expected_size} bytes, but the file has {file_size}")

    def read_into(self, name: str, destination: Tensor, start: int = 0) -> None:
        """Fill `destination` with the elements of the flattened tensor `name`, from index `start`."""
        dtype, (begin, end) = _DTYPES[self._entries[name]["dtype"]], self._entries[name]["data_offsets"]
        if destination.numel() and begin + (start + destination.numel()) * dtype.itemsize > end:
            raise ValueError(f"Tensor {name!r} has fewer than {start + destination.numel()} elements.")
        offset = self._data_offset + begin + start * dtype.itemsize
        for chunk in split_into_chunks(destination.detach()):
            buffer = torch.empty(chunk.shape, dtype=dtype)
            self._file.seek(offset)
            if self._file.readinto(_view_bytes(buffer)) != buffer.nbytes:
                raise OSError(f"the file ends inside tensor {name!r}")
            chunk.copy_(buffer)
            offset += buffer.nbytes


def _view_bytes(tensor: Tensor) -> memoryview:
    # A contiguous tensor with one element may have any stride, which `view(dtype)` rejects.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data
