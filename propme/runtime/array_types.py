"""Annotations that declare the exact type of a kernel's array, so that it can be compiled before its first call.

Every array is C-contiguous, and writable unless its name says otherwise. Numba compiles another version of a kernel for
an argument of any other type.
"""

from typing import Annotated

import numpy as np
from numba import types

BoolArray = Annotated[np.ndarray, types.boolean[::1]]
ByteArray = Annotated[np.ndarray, types.uint8[::1]]
ReadOnlyByteArray = Annotated[np.ndarray, types.uint8[::1].copy(readonly=True)]  # From np.frombuffer(bytes).
Int32Array = Annotated[np.ndarray, types.int32[::1]]
UInt32Array = Annotated[np.ndarray, types.uint32[::1]]
ReadOnlyUInt32Array = Annotated[np.ndarray, types.uint32[::1].copy(readonly=True)]
Int64Array = Annotated[np.ndarray, types.int64[::1]]
UInt64Array = Annotated[np.ndarray, types.uint64[::1]]
Int64Matrix = Annotated[np.ndarray, types.int64[:, ::1]]
Int64Tensor = Annotated[np.ndarray, types.int64[:, :, ::1]]
