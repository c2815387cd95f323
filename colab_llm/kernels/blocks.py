"""What the kernels and the tensor-free scheduler must agree on."""

PAGE = 16  # tokens in a page of the KV cache
SCRATCH_PAGE = 0  # never given to a sequence: padding and trial steps write here
FLAT_TOKENS = 64  # a step of up to this many tokens runs wholly on the decode kernels


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)
