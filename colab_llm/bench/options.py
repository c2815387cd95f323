"""What a run measures, read as leniently as the server's own options."""

import math
import os
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from colab_llm.errors import SettingsError
from colab_llm.settings import api_base_url, flag


def _numbers(value: object) -> object:
    if isinstance(value, str):
        return re.findall(r"[^\s,()\[\]]+", value)
    return [value] if isinstance(value, int) else value


_Users = Annotated[tuple[Annotated[int, Field(ge=1, le=1024)], ...], BeforeValidator(_numbers)]
_Sizes = Annotated[tuple[Annotated[int, Field(ge=1, le=10**6)], ...], BeforeValidator(_numbers)]


class BenchOptions(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, str_strip_whitespace=True)

    url: str | None = None
    """An OpenAI-compatible server, in place of a model. Its key goes in COLAB_LLM_BENCH_KEY."""
    model: str = ""
    """The model's name at that server. Default: the first that it lists."""
    users: _Users = Field((1, 8, 32), min_length=1)
    """How many ask at once, with commas. Default: 1,8,32."""
    prompts: _Sizes = Field((32, 512, 4000), min_length=1)
    """The prompts' lengths in tokens, with commas. Default: 32,512,4000."""
    tokens: int = Field(128, ge=2)
    """The length of each answer."""
    rounds: int = Field(1, ge=1)
    """Measure each row this often, and report the median."""
    seconds: float | None = Field(None, gt=0)
    """Leave out rows that would end later. Default: 120, if users and prompts are unset."""
    output: Path = Path("bench")
    """Where the figures and the plot go. Default: bench, for bench.json and bench.png."""

    @property
    def time_limit(self) -> float:
        are_chosen = self.model_fields_set & {"users", "prompts"}
        return self.seconds or (math.inf if are_chosen else 120)

    @field_validator("url")
    @classmethod
    def _base_url(cls, url: str | None) -> str | None:
        return None if url is None else api_base_url(url)

    @field_validator("output")
    @classmethod
    def _writable(cls, output: Path) -> Path:
        output = output.expanduser()
        output = output / "bench" if output.is_dir() else output
        if not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
            raise ValueError("its folder is missing, or cannot be written to")
        return output.with_suffix("") if output.suffix.lower() in (".json", ".png") else output

    @classmethod
    def parse(cls, **options: Any) -> Self:
        try:
            return cls(**{"output": "bench", **options})
        except ValidationError as error:
            fault = error.errors()[0]
            name, reason = str(fault["loc"][0]), fault["msg"].removeprefix("Value error, ")
            hint = cls.model_fields[name].description
            raise SettingsError(f"Bad value for {flag(name)}: {reason}. {hint}") from None
