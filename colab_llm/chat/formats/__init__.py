"""Prompt formats for models that bring no chat template. It needs no tokenizer.

A format is a Jinja chat template. Those in this folder leave the first BOS to the tokenizer.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from jinja2.sandbox import ImmutableSandboxedEnvironment

from colab_llm.chat.history import alternating
from colab_llm.errors import RequestError, SettingsError
from colab_llm.generation import Message

# What a repo's name must hold. A fine-tune's name comes before its base model's.
_BY_REPO = {
    "samantha": ["samantha"],
    "landmark": ["landmark"],
    "airoboros": ["airoboros"],
    "openchat": ["openchat"],
    "starchat": ["starchat"],
    "zephyr": ["zephyr"],
    "tulu": ["tulu"],
    "orca-mini-v3": ["orca", "mini", "v3"],
    "orca-mini": ["orca", "mini"],
    "vicuna-1.1": ["vicuna", r"(?<!\d)1[._]1(?![\db])"],
    "vicuna-1.3": ["vicuna"],
    "wizardlm": ["wizardlm"],
    "llama-2": ["llama[-_]?2(?![0-9]*b).*chat|chat.*llama[-_]?2|code[-_]?llama.*instruct"],
    "mistral": ["mi[sx]tral", "instruct"],
    "chatml": ["mpt", "chat"],
    "alpaca": ["alpaca|instruct"],
}
_SAME_AS = {"landmark": "vicuna-1.1"}
NAMES = tuple(sorted(_BY_REPO))
_STOP_LINE = re.compile(r"\s*\{#-?\s*stop:(.*?)-?#\}", re.DOTALL)


@dataclass(frozen=True)
class PromptFormat:
    name: str
    source: str
    stops: tuple[str, ...]

    def wrap(self, prompt: str | Sequence[Message]) -> str:
        """A user's text or a chat without tools, for a server that tokenizes it itself."""
        messages = [Message("user", prompt)] if isinstance(prompt, str) else prompt
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        return environment.from_string(self.source).render(
            messages=[{"role": m.role, "content": m.text} for m in alternating(messages, True)],
            add_generation_prompt=True,
            bos_token="<s>",
            eos_token="</s>",
        )


def named(name: str) -> PromptFormat:
    """Never reads a file of the caller's choosing, so `name` may come from a request."""
    if (known := name.strip().lower().replace("_", "-")) not in NAMES:
        raise RequestError(
            f"There is no such prompt format. Give one of: {', '.join(NAMES)}.", "prompt_format"
        )
    return _built_in(known)


def for_repo(repo: str) -> PromptFormat | None:
    name = repo.rstrip("/").rpartition("/")[2].lower()
    matching = (n for n, parts in _BY_REPO.items() if all(re.search(p, name) for p in parts))
    return next(map(_built_in, matching), None)


def from_option(name_or_file: str) -> PromptFormat:
    """What --prompt-format names. Raises SettingsError."""
    try:
        return named(name_or_file)
    except RequestError:
        file = Path(name_or_file).expanduser()
    try:
        return _read(str(file), file)
    except (OSError, UnicodeError):
        raise SettingsError(
            f"--prompt-format {name_or_file} is neither a UTF-8 file nor a format's name. "
            f"Give a Jinja file or one of: {', '.join(NAMES)}."
        ) from None


def check_raw_option(name: str | None) -> None:
    """Raises SettingsError unless --raw-prompt-format may be `name`."""
    if name is not None and name.replace("_", "-") not in ("chat", "none", *NAMES):
        raise SettingsError(
            f"--raw-prompt-format {name} is not a format. Give chat or one of: {', '.join(NAMES)}."
        )


@cache
def _built_in(name: str) -> PromptFormat:
    return _read(name, Path(__file__).with_name(f"{_SAME_AS.get(name, name)}.jinja"))


def _read(name: str, file: Path) -> PromptFormat:
    source = file.read_text("utf-8-sig")
    line = _STOP_LINE.match(source)
    try:
        stops = json.loads(line[1]) if line else []
    except ValueError:
        stops = None
    if not isinstance(stops, list) or not all(isinstance(stop, str) for stop in stops):
        raise SettingsError(f'{file} has a bad stop line. Write it as {{# stop: ["USER:"] #}}.')
    return PromptFormat(name, source, tuple(stops))
