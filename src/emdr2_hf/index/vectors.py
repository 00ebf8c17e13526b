"""Passage vectors in memory or mapped from a .npy file, stored once for numpy, torch, Arrow and faiss."""

import io
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from emdr2_hf.storage.files import reading

# The size of a .npy header. The same room precedes vectors in memory: faiss maps vectors only behind its own header.
HEADROOM = 128
_BLOCK_BYTES = 2**26


class Vectors:
    """A matrix `array` of [passages, width] that begins HEADROOM bytes into `buffer`."""

    def __init__(self, buffer: np.ndarray, shape: tuple[int, int], dtype: str) -> None:
        self.buffer = buffer
        self.array = buffer[HEADROOM:].view(dtype).reshape(shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).collect, (self.blocks(), self.array.shape, self.array.dtype.name)

    @classmethod
    def collect(cls, blocks: Iterable[np.ndarray], shape: tuple[int, int], dtype: str) -> "Vectors":
        vectors = cls(np.empty(HEADROOM + shape[0] * _row_bytes(shape, dtype), np.uint8), shape, dtype)
        row = 0
        for block in blocks:
            vectors.array[row : row + len(block)] = block
            row += len(block)
        return vectors

    @classmethod
    def open(cls, path: Path, shape: tuple[int, int], dtype: str) -> "Vectors":
        with reading(path):
            # Copy-on-write: the file may be read-only, and is never changed.
            buffer = np.asarray(np.memmap(path, np.uint8, mode="c"))
            header = io.BytesIO(buffer[:HEADROOM].tobytes())
            np.lib.format.read_magic(header)
            if np.lib.format.read_array_header_1_0(header) != (shape, False, np.dtype(dtype)):
                raise ValueError(f"it does not hold {shape[0]} {dtype} vectors of width {shape[1]}")
            return cls(buffer, shape, dtype)

    def blocks(self) -> list[np.ndarray]:
        rows = max(1, _BLOCK_BYTES // self.array[0].nbytes)
        return [self.array[start : start + rows] for start in range(0, len(self.array), rows)]

    def save(self, path: Path) -> None:
        append_vectors(path, self.array.shape, self.array.dtype.name, lambda _: self.blocks())

    def column(self) -> pa.ChunkedArray:
        """The vectors as an Arrow column, without a copy."""
        width = self.array.shape[1]
        return pa.chunked_array(pa.FixedSizeListArray.from_arrays(b.reshape(-1), width) for b in self.blocks())


def rows_written(path: Path, shape: tuple[int, ...], dtype: str) -> int:
    return max(0, path.stat().st_size - HEADROOM) // _row_bytes(shape, dtype) if path.exists() else 0


def append_vectors(
    path: Path, shape: tuple[int, ...], dtype: str, blocks_from: Callable[[int], Iterable[np.ndarray]], unit: int = 1
) -> None:
    """Complete a .npy file. It keeps the whole `unit`s of rows that it has, and `blocks_from(row)` gives the rest."""
    done = rows_written(path, shape, dtype)
    if done < shape[0]:
        done -= done % unit
    with path.open("r+b" if done else "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        )
        file.seek(HEADROOM + done * _row_bytes(shape, dtype))
        file.truncate()
        for block in blocks_from(done):
            file.write(np.ascontiguousarray(block, dtype=dtype).data)
            file.flush()
        os.fsync(file.fileno())


def _row_bytes(shape: tuple[int, ...], dtype: str) -> int:
    return shape[1] * np.dtype(dtype).itemsize
