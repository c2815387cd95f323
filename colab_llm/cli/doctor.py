"""`colab-llm doctor`: what a bug report needs. It downloads nothing, and shows no secret."""

import asyncio
import importlib.metadata
import os
import platform
import shutil
from collections.abc import Callable, Iterator
from functools import partial

import psutil

from colab_llm.hosting import hosted_notebook
from colab_llm.processes.child import output_of
from colab_llm.processes.find import Executable, installed
from colab_llm.settings import Settings
from colab_llm.tunnels.programs import present_cloudflared, present_ngrok

Check = tuple[str, Callable[[], object]]

_PACKAGES = (
    "colab-llm",
    "torch",
    "triton",
    "transformers",
    "tokenizers",
    "huggingface-hub",
    "safetensors",
    "llguidance",
    "fastapi",
    "starlette",
    "uvicorn",
    "pydantic",
    "pyngrok",
    "ipywidgets",
)
_SECRETS = (
    "COLAB_LLM_API_KEY",
    "COLAB_LLM_UPSTREAM_KEY",
    "HF_TOKEN",
    "TUNNEL_TOKEN",
    "NGROK_AUTHTOKEN",
)


def run(settings: Settings) -> int:
    """Print the report. Returns 1 if a check failed, else 0."""
    sections = {
        "Machine": _machine(settings),
        "Versions": ((name, partial(_version, name)) for name in _PACKAGES),
        "Programs": _programs(settings),
        "Variables": ((name, partial(_presence, name)) for name in _SECRETS),
        "GPU and kernels": _kernels(settings),  # last, as a bad kernel can end the process
    }
    failed = False
    for title, checks in sections.items():
        print(title)
        try:
            for name, check in checks:
                failed |= not _report(name, check)
        except Exception as error:  # torch cannot be imported, or there is no such GPU
            print(f"  {_failure(error)}")
            failed = True
    return int(failed)


def _report(name: str, check: Callable[[], object]) -> bool:
    print(f"  {name:<24}", end="", flush=True)
    try:
        print(check() or "passed")
    except Exception as error:
        print(_failure(error))
        return False
    return True


def _failure(error: Exception) -> str:
    text = f"FAILED: {type(error).__name__}: {' '.join(str(error).split())}"
    for secret in filter(None, (os.environ.get(name, "").strip() for name in _SECRETS)):
        text = text.replace(secret, "***")
    return text


def _machine(settings: Settings) -> Iterator[Check]:
    memory = psutil.virtual_memory()
    yield "System", platform.platform
    yield "Python", platform.python_version
    yield "Notebook host", lambda: hosted_notebook() or "none"
    yield "CPUs", os.cpu_count
    yield "RAM", lambda: _free_of(memory.available, memory.total)
    yield "Disk", lambda: _free_of((disk := shutil.disk_usage(".")).free, disk.total)
    yield "Log file", lambda: settings.log_file


def _free_of(free: int, total: int) -> str:
    return f"{free / 1e9:.1f} GB free of {total / 1e9:.1f}"


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _presence(variable: str) -> str:
    return "set" if os.environ.get(variable, "").strip() else "not set"


def _programs(settings: Settings) -> Iterator[Check]:
    yield "cloudflared", lambda: _tunnel_program(present_cloudflared(settings.cloudflared))
    yield "ngrok", lambda: _tunnel_program(present_ngrok())
    yield "llama-server", lambda: _path(installed("llama-server", settings.llama_server))
    yield "vllm", lambda: _path(installed("vllm", settings.vllm))


def _path(program: Executable | None) -> str:
    return program.path if program else "not found"


def _tunnel_program(program: Executable | None) -> str:
    if not program:
        return "not found; it is downloaded when first needed"
    environment = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    lines = asyncio.run(output_of([program.path, "--version"], environment))
    return ": ".join([program.path, *lines[:1]])


def _kernels(settings: Settings) -> Iterator[Check]:
    import torch

    from colab_llm.kernels import self_tests
    from colab_llm.kernels.device import Device, kernels_at
    from colab_llm.kernels.shapes import AttentionShape, LinearShape, NormShape, Shape, WeightFormat

    def gpu(index: int) -> str:
        major, minor = torch.cuda.get_device_capability(index)
        memory = _free_of(*torch.cuda.mem_get_info(index))
        return f"{torch.cuda.get_device_name(index)}, sm{major}{minor}, {memory}"

    yield "CUDA of torch", lambda: torch.version.cuda or "none"
    yield "GPUs", lambda: torch.cuda.device_count() or "none"
    for index in range(torch.cuda.device_count()):
        yield f"GPU {index}", partial(gpu, index)
    device = Device.select(settings.device)
    dtype = device.dtype(settings.dtype)
    levels, limit = device.levels(dtype)
    yield "Kernel levels", lambda: ", ".join(levels) + (f" ({limit})" if limit else "")
    torch.manual_seed(0)
    # Small shapes of the usual kind. A model's own, and its graphs, are checked at each load.
    where, matmul = device.where, LinearShape((WeightFormat("asymmetric", 32, 256, 4, 128),))
    x = torch.randn(64, 64)

    def plain() -> None:
        ours = x.to(where, dtype)
        self_tests.require_agreement("torch", (ours @ ours).cpu(), x.double() @ x.double())

    yield "torch: matmul", plain
    kernels, heads = kernels_at(levels[0], dtype), AttentionShape(2, 1, 128, rotated=128)
    shapes: list[Shape] = [matmul, NormShape(4096, kernels.dtype), heads]
    for name, shape in zip(("matmul", "norm", "attention"), shapes, strict=True):
        for test in kernels.self_tests(shape, where):
            yield f"{test.level}: {name}", test.run
