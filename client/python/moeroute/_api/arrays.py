"""Arrays of any library, in the form that the bindings take. Needs torch only for tensors."""

import importlib
import sys
from typing import Any

import ml_dtypes
import numpy as np

Array = Any  # A NumPy array, a torch tensor, or anything else with __dlpack__.
Shared = tuple[Any, str]  # Something that DLPack can import, and the name of its dtype.

_DLPACK_CUDA = 2
_LEGACY_STREAM = 1
_AS_BITS = {"bfloat16": np.uint16, "float8_e4m3fn": np.uint8}  # NumPy's DLPack knows neither.


def _torch_of(array: Array) -> Any:
    torch = sys.modules.get("torch")
    return torch if torch is not None and isinstance(array, torch.Tensor) else None


def _cupy_of(array: Array) -> Any:
    cupy = sys.modules.get("cupy")
    return cupy if cupy is not None and isinstance(array, cupy.ndarray) else None


def dtype_name(dtype: Any) -> str:
    """The name of a NumPy or torch dtype, or of a NumPy scalar type."""
    if isinstance(dtype, type | np.dtype):
        return np.dtype(dtype).name
    return str(dtype).rpartition(".")[2]


def _has_dense_rows(shape: tuple[int, ...], strides: tuple[int, ...], item: int) -> bool:
    return len(shape) == 2 and strides[1] == item and strides[0] >= shape[1] * item


def _check(name: str, array: Array) -> None:
    if not hasattr(array, "__dlpack__"):
        raise ValueError(f"{name} must be an array with __dlpack__, got {type(array).__name__}")


def share(name: str, array: Array, copy: bool, strided: bool) -> Shared:
    """With `copy`, copies a layout that the kernels cannot read; `strided` lets rows have gaps."""
    if torch := _torch_of(array):
        if array.layout != torch.strided or array.is_meta:
            raise ValueError(
                f"{name} must be a dense tensor with data, got {array.layout} on {array.device}"
            )
        array = array.detach().resolve_neg()
        if copy and not (strided and _has_dense_rows(array.shape, array.stride(), 1)):
            array = array.contiguous()
        return torch.utils.dlpack.to_dlpack(array), dtype_name(array.dtype)
    _check(name, array)
    dtype = dtype_name(array.dtype)
    if not (isinstance(array, np.ndarray) or _cupy_of(array)):
        return array, dtype
    sliced = strided and _has_dense_rows(array.shape, array.strides, array.itemsize)
    if cupy := _cupy_of(array):
        with array.device:
            array = cupy.ascontiguousarray(array) if copy and not sliced else array
            return array.__dlpack__(stream=-1), dtype  # The call is on its stream.
    if copy:
        native = array.dtype.newbyteorder("=")
        array = np.require(array, native, ["A"] if sliced else ["A", "C"])
    return array.view(_AS_BITS[dtype]) if dtype in _AS_BITS else array, dtype


def as_numbers(name: str, values: Any) -> Array:
    """Nested lists, or an array of any real dtype, as one of a dtype that the bindings have."""
    if _torch_of(values):
        return values.float() if values.is_floating_point() else values.long()
    if hasattr(values, "__dlpack__") and not isinstance(values, np.ndarray):
        return values
    try:
        array = np.asarray(values)
        whole = array.dtype.kind in "iu"
        with np.errstate(over="ignore"):
            return array.astype(np.int64 if whole else np.float32, casting="same_kind")
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be an array of numbers, got {values!r:.80}") from None


def gpu_of(name: str, array: Array) -> int:
    """The CUDA ordinal, or -1."""
    _check(name, array)
    if _torch_of(array):
        return int(array.get_device()) if array.is_cuda else -1
    kind, ordinal = array.__dlpack_device__()
    return int(ordinal) if kind == _DLPACK_CUDA else -1


def _raw_stream(torch: Any, gpu: int) -> int:
    # torch.cuda.current_stream() takes as long as a whole call.
    return int(torch._C._cuda_getCurrentRawStream(gpu))


def stream_of(array: Array, gpu: int) -> int:
    """The current stream of its library, for an array on that GPU.

    If that is unknown it is CUDA's legacy stream, which DLPack orders after the library's own work,
    and which the bindings wait for.
    """
    if torch := _torch_of(array):
        return _raw_stream(torch, gpu)
    if cupy := _cupy_of(array):
        with array.device:
            return int(cupy.cuda.get_current_stream().ptr)
    return _LEGACY_STREAM


def empty_like(like: Array, shape: tuple[int, ...], dtype: str) -> Array | None:
    """An uninitialised array of the same library and device, or else NumPy's.

    None for another library, whose arrays may be immutable, as JAX's are: see `adopt`.
    """
    if torch := _torch_of(like):
        return torch.empty(shape, dtype=getattr(torch, dtype), device=like.device)
    if cupy := _cupy_of(like):
        with like.device:
            return cupy.empty(shape, dtype)
    if isinstance(like, np.ndarray) or not hasattr(like, "__array_namespace__"):
        return np.empty(shape, dtype)
    return None


def adopt(like: Array, shared: Shared) -> Array:
    """An array of the same library, over memory that the bindings have finished writing."""
    return like.__array_namespace__().from_dlpack(shared[0])


def empty_as(like: Array, shape: tuple[int, ...]) -> Array:
    """An uninitialised array of the same dtype: torch's or CuPy's if that is, or else NumPy's."""
    if _torch_of(like):
        return like.new_empty(shape)
    return empty_like(like if _cupy_of(like) else None, shape, dtype_name(like.dtype))


def view_of(shared: Shared, *, as_torch: bool) -> Array:
    """A torch tensor or a NumPy array over memory of the bindings."""
    source, dtype = shared
    if as_torch:
        torch = importlib.import_module("torch")
        return torch.from_dlpack(source).view(getattr(torch, dtype))
    array = np.from_dlpack(source)
    return array.view(getattr(ml_dtypes, dtype)) if dtype in _AS_BITS else array


def is_torch(array: Array) -> bool:
    return _torch_of(array) is not None


def current_stream(gpu: int | None = None) -> int:
    """torch's current stream on a GPU, by default its current one, if it uses any."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return 0
    return _raw_stream(torch, torch.cuda.current_device() if gpu is None else gpu)
