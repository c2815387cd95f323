"""How many NVIDIA GPUs a child would see. The server itself never loads torch or CUDA."""

import os

from colab_llm.errors import ProgramError
from colab_llm.processes.child import output_of
from colab_llm.processes.environment import inherited


async def count_gpus() -> int:
    try:
        lines = await output_of(["nvidia-smi", "-L"], inherited())
    except ProgramError:
        return 0
    count = sum(line.startswith("GPU ") for line in lines)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return count
    return min(count, sum(each.strip() not in ("", "-1") for each in visible.split(",")))
