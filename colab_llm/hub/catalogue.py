"""The models that the form, the panel and the `models` command offer."""

import re
from typing import NamedTuple


class Listed(NamedTuple):
    repo: str  # an EXL2 or EXL3 repo keeps its weights on branches, which a Hub URL can name
    good_for: str
    gigabytes: float  # to download. A test holds this and the context to the plan's figures
    t4_context: int
    can: str


MODELS = (
    Listed("Qwen/Qwen3-8B-AWQ", "Most things: the default", 6.1, 40_000, "thinks, tools"),
    Listed("Qwen/Qwen3-4B-AWQ", "Speed, and many users", 2.7, 40_000, "thinks, tools"),
    Listed("Qwen/Qwen3-14B-AWQ", "Harder questions", 10, 25_000, "thinks, tools"),
    Listed(
        "RedHatAI/Qwen3.5-9B-quantized.w4a16",
        "Long documents, screenshots",
        7.7,
        118_000,
        "sees, thinks, tools",
    ),
    Listed(
        "google/gemma-4-12B-it-qat-w4a16-ct", "Writing, photos", 7.7, 262_000, "sees, thinks, tools"
    ),
    Listed("openai/gpt-oss-20b", "Reasoning and agents", 13.8, 34_000, "thinks, tools"),
    Listed("Qwen/Qwen2.5-Coder-7B-Instruct-GPTQ-Int4", "Code", 5.6, 32_000, "tools"),
    Listed(
        "hugging-quants/Meta-Llama-3.1-8B-Instruct-GPTQ-INT4",
        "Chat without thinking",
        5.7,
        60_000,
        "tools",
    ),
    Listed(
        "hf.co/turboderp/Llama-3.1-8B-Instruct-exl2/tree/4.0bpw",
        "The same, in EXL2",
        5.7,
        60_000,
        "tools",
    ),
    Listed("HuggingFaceTB/SmolLM2-135M-Instruct", "A trial with no GPU", 0.3, 8_000, ""),
)
HEADING = ("Model", "Good for", "Size", "T4 context", "Can")
NOTE = (
    "Size and context are the plan's estimates, not measurements, for each model's published shape "
    "at 4 bits. A vision tower, or layers that a repo leaves unquantized, take more room."
)


def rows() -> list[tuple[str, ...]]:
    return [
        (
            each.repo,
            each.good_for,
            f"{each.gigabytes:g} GB",
            f"{each.t4_context // 1000}k",
            each.can,
        )
        for each in MODELS
    ]


def suggestion(typed: str) -> str:
    """A sentence for a name that is no repo, such as Ollama's `qwen3:8b`, or else nothing."""
    wanted = _words(typed.rpartition("/")[2]) - {"latest", "instruct", "it", "chat"}
    for each in MODELS:
        if wanted and wanted <= _words(each.repo) and each.repo != typed:
            return f" Did you mean {each.repo}?"
    return "" if "/" in typed else " `python -m colab_llm models` lists some that fit a T4."


def _words(name: str) -> set[str]:
    """So that `llama3.1:8b` and `Llama-3.1-8B` agree. Ollama's `q4_K_M` says nothing of a repo."""
    name = re.sub(r"[-:](q\d\w*|fp16)$", "", name.lower())
    return set(re.findall(r"\d+(?:\.\d+)?[bm]?|[a-z]+", name))
