"""float16 matmuls are summed in float32, as cuBLAS does. It is much faster on a CPU too."""

import torch

_MATMULS = {"mm", "bmm", "matmul", "__matmul__", "linear"}


def like_cublas(name, function, operands):
    """`function`, or what stands in for it if it is such a matmul."""
    if name not in _MATMULS or any(each.dtype != torch.half for each in operands):
        return function

    def call(*args, out=None, **kwargs):
        plain = getattr(function, "overloadpacket", function)  # the overload that has no `out`
        result = plain(*(x if x is None else x.float() for x in args), **kwargs)
        return result.half() if out is None else out.copy_(result)

    return call
