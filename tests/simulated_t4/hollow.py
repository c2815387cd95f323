"""A T4 that counts bytes but computes nothing, so that a model of full size starts in seconds.

Every float is zero. A large tensor's memory is never touched, so it takes no RAM. Small integers
and booleans are computed as usual, since they steer the program.
"""

import contextlib
from unittest.mock import patch

import torch
import triton
from torch.fx.experimental import _config as shape_rules
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulated_t4.device import SimulatedT4
from tests.simulated_t4.memory import tensors_in

SMALL_BYTES = 1 << 18
_ANSWERS = {"_local_scalar_dense": 0, "equal": True}  # about a large tensor


class HollowT4(SimulatedT4):
    computes = False
    watcher = contextlib.nullcontext()  # or a dispatch mode that is to see each operation

    def run_operation(self, function, args, kwargs):
        with _Hollow(), self.watcher:
            return function(*args, **kwargs)

    @contextlib.contextmanager
    def plugged_in(self):
        with (
            super().plugged_in(),
            patch.object(triton.JITFunction, "run", lambda *_, **__: None),
            shape_rules.patch(meta_nonzero_assume_all_nonzero=True),  # a mask picks every element
        ):
            yield self


def hollow_tensor(shape, dtype, strides=None):
    shaped = torch.empty(shape, dtype=dtype, device="meta")
    tensor = torch.empty_strided(shape, strides or shaped.stride(), dtype=dtype)
    return tensor if _is_large(tensor) else tensor.zero_()


def _is_large(tensor):
    return tensor.untyped_storage().nbytes() > SMALL_BYTES


class _Hollow(TorchDispatchMode):
    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        if name == "scaled_dot_product_attention":  # the memory-efficient kernel keeps no scores
            return hollow_tensor((*args[0].shape[:-1], args[2].shape[-1]), args[0].dtype)
        if operation._can_decompose():
            with self:
                return operation._op_dk(
                    torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs
                )
        if operation.is_view or torch.Tag.inplace_view in operation.tags or name == "_unsafe_view":
            return operation(*args, **kwargs)
        large = any(map(_is_large, tensors_in([args, kwargs])))
        if operation._schema.is_mutable:
            written = kwargs.get("out", args[0]) if operation._schema.returns else None
            return written if large else operation(*args, **kwargs)
        if name in _ANSWERS:
            return _ANSWERS[name] if large else operation(*args, **kwargs)
        by_mask = name != "index" or any(each.dtype == torch.bool for each in tensors_in(args[1]))
        if torch.Tag.dynamic_output_shape in operation.tags and by_mask and not large:
            return operation(*args, **kwargs)
        shaped = _on_meta(operation, args, kwargs)
        results = tensors_in(shaped)
        steers = not any(each.is_floating_point() or _is_large(each) for each in results)
        if steers and not large and "empty" not in name:
            return operation(*args, **kwargs)
        made = [hollow_tensor(each.shape, each.dtype, each.stride()) for each in results]
        if name == "all":
            made[0].fill_(True)
        return made[0] if isinstance(shaped, torch.Tensor) else tuple(made)


_SHAPES = {}  # torch works shapes out slowly, and each layer asks the same


def _on_meta(operation, args, kwargs):
    def describe(value):
        if isinstance(value, torch.Tensor):
            return value.shape, value.stride(), value.dtype
        return (
            tuple(map(describe, value)) if isinstance(value, list | tuple) else (type(value), value)
        )

    def to_meta(value):
        if isinstance(value, torch.Tensor):
            return torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device="meta"
            )
        if isinstance(value, list | tuple):
            return list(map(to_meta, value))
        return torch.device("meta") if isinstance(value, torch.device) else value

    key = operation, describe(args), describe(list(kwargs.items()))
    if key not in _SHAPES:
        named = {name: to_meta(value) for name, value in kwargs.items()}
        _SHAPES[key] = operation(*to_meta(args), **named)
    return _SHAPES[key]
