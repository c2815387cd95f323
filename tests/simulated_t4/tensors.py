"""CPU tensors that behave as CUDA's do: they say `cuda:0`, and do not mix with the host's."""

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias
from torch.overrides import TorchFunctionMode

from tests.simulated_t4.cublas import like_cublas
from tests.simulated_t4.memory import block_of, spoil, storage_of, tensors_in

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
_METADATA = {"dim", "size", "stride", "numel", "data_ptr", "is_contiguous", "untyped_storage"}
_METADATA |= {"__len__", "__hash__", "__set__", "__repr__", "_has_compatible_shallow_copy_type"}
_METADATA |= {"view_as", "expand_as", "element_size", "is_floating_point", "storage_offset"}
# The host needs a value, or a result's size.
_WAITING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__"}
_WAITING |= {"__format__", "equal", "allclose", "nonzero", "argwhere", "masked_select"}
_WAITING |= {"unique", "unique_consecutive", "bincount", "new_tensor"}
_MIXED = "Expected all tensors to be on the same device, but found cuda:0 and cpu"


class CudaTensors(TorchFunctionMode):
    def __init__(self, t4):
        super().__init__()
        self._t4, self._stream = t4, t4.stream

    def __torch_function__(self, function, _, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            asked = getattr(function.__self__, "__name__", "")
            if asked in _PROPERTIES and block_of(args[0]):
                return _PROPERTIES[asked]
            return function(*args)
        if name in _METADATA:
            return function(*args, **kwargs)
        if name == "pin_memory":
            if block_of(args[0]):
                raise RuntimeError("cannot pin 'torch.cuda.Tensor'")
            return _pinned(args[0].clone())
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *args, **kwargs)
        if name == "copy_" and bool(block_of(args[0])) != bool(block_of(args[1])):
            return self._copy_across(*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            return _pinned(function(*args, **kwargs))
        return self._compute(name, function, args, kwargs)

    def _compute(self, name, function, args, kwargs):
        given = [t for t in tensors_in([args, kwargs]) if not isinstance(t, CausalBias)]
        on_device = any(map(block_of, given))
        if on_device and name in ("__getitem__", "__setitem__"):
            self._check_indexing(*args)
            on_device = bool(block_of(args[0]))
        elif on_device:
            self._check_operands(name, given, args, kwargs)
        if kwargs.get("device") is not None:
            if name in ("tensor", "as_tensor") and is_cuda(kwargs["device"]) != on_device:
                self._stream.wait("a copy")
                function = _cloning(function)
            if on_device := is_cuda(kwargs["device"]):
                if kwargs.get("generator") is not None:
                    raise RuntimeError("Expected a 'cuda' device type for generator")
                kwargs["device"] = CPU
        if not on_device:
            return function(*args, **kwargs)
        computes = self._t4.computes and not self._stream.capturing
        function = like_cublas(name, function, given) if computes else function
        result = self._t4.run_operation(function, args, kwargs)
        if computes and "empty" in name and isinstance(result, Tensor):
            spoil(result)
        return self._place(result)

    def _check_operands(self, name, given, args, kwargs):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if any(t.dim() and not block_of(t) and not t.is_meta for t in given):
            raise RuntimeError(f"{_MIXED}, in {name}")
        counts_are_a_tensor = name == "repeat_interleave" and (len(given) > 1 or len(args) == 1)
        sized_by_values = counts_are_a_tensor and "output_size" not in kwargs
        if name in _WAITING or sized_by_values or (name == "where" and len(args) + len(kwargs) < 2):
            self._stream.wait(name)

    def _check_indexing(self, tensor, index, value=None):
        index = index if isinstance(index, tuple) else (index,)
        picks = [each for each in index if isinstance(each, Tensor | list | range)]
        on_device = [each for each in picks if isinstance(each, Tensor) and block_of(each)]
        if not block_of(tensor) and any(each.dim() for each in on_device):
            raise RuntimeError("indices should be on the cpu, as the indexed tensor is")
        if len(on_device) < len(picks) or any(p.dtype == torch.bool or not p.dim() for p in picks):
            self._stream.wait("an index")
        is_array = isinstance(value, Tensor) and value.dim()
        if is_array and bool(block_of(value)) != bool(block_of(tensor)):
            if picks:
                raise RuntimeError(f"{_MIXED}, in index_put")
            self._stream.wait("a copy")

    def _move(self, name, tensor, *args, non_blocking=False, **kwargs):
        was_on_device = bool(block_of(tensor))
        where = {"cpu": CPU, "cuda": CUDA}.get(name, kwargs.pop("device", None))
        for each in args:
            if isinstance(each, Tensor):
                where, kwargs["dtype"] = CUDA if block_of(each) else each.device, each.dtype
            elif isinstance(each, torch.dtype):
                kwargs["dtype"] = each
            elif isinstance(each, bool):
                non_blocking = each
            elif each is not None:
                where = each
        to_device = was_on_device if where is None else is_cuda(where)
        if str(where) == "meta" or not (to_device or was_on_device):
            return tensor.to(device=where, **kwargs)
        if to_device and was_on_device:
            return self._place(self._t4.run_operation(Tensor.to, (tensor,), kwargs))
        result = torch.empty_like(tensor, dtype=kwargs.get("dtype"))
        result = self._place(result) if to_device else _pinned(result)
        return self._copy_across(result, tensor, non_blocking)

    def _copy_across(self, target, source, non_blocking=False):
        host = source if block_of(target) else target
        if not (non_blocking and getattr(storage_of(host), "pinned", False)):
            self._stream.wait("a copy")
        elif host is target:
            self._stream.copy_later(target, source.clone())
            return target
        self._stream.forbid_in_capture("a copy from the host")
        return self._t4.run_operation(Tensor.copy_, (target, source), {})

    def _place(self, result):
        for tensor in tensors_in(result):
            if not block_of(tensor):
                self._t4.allocate(tensor)
        return result


def is_cuda(device):
    return isinstance(device, int) or str(device).startswith("cuda")


def _pinned(tensor):
    storage_of(tensor).pinned = True
    return tensor


def _cloning(function):
    """On the CPU `as_tensor` would share its argument's memory."""
    return lambda *args, **kwargs: function(*args, **kwargs).clone()
