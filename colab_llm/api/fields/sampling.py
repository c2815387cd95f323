"""The sampling and stop fields that every dialect takes, by their usual names."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from colab_llm.api.http import limits
from colab_llm.api.http.bodies import FAIL_FAST, Body, should_be, unsupported
from colab_llm.generation import Chat, Request, Sampling


def _as_mapping(bias: object) -> object:
    """llama.cpp's form is a list of pairs, in which false bans a token. PHP writes {} as []."""
    if not isinstance(bias, list):
        return bias
    try:
        return {token: -100 if value is False else value for token, value in bias}
    except (TypeError, ValueError):
        return bias


# llama.cpp, LM Studio and their clients say -1 for no cap.
_NO_CAP = BeforeValidator(lambda count: None if count in (-1, "-1") else count)
_Fraction = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_StopString = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
_Stop = Annotated[
    _StopString | Annotated[list[_StopString], Field(max_length=limits.STOP_STRINGS)],
    should_be(
        f"a string or a list of at most {limits.STOP_STRINGS}, "
        f"each of at most {limits.STOP_CHARACTERS} characters"
    ),
]
_LogitBias = Annotated[
    dict[Annotated[int, Field(ge=0, le=limits.INT32)], Annotated[float, Field(ge=-100, le=100)]],
    FAIL_FAST,
    Field(max_length=limits.BIASED_TOKENS),
    BeforeValidator(_as_mapping),
    should_be(f"an object of at most {limits.BIASED_TOKENS} token ids, each from -100 to 100"),
]
Index = Annotated[int, Field(strict=True, ge=0, le=limits.INT32)]  # of a token or a layer
_DolaLayers = Annotated[
    Literal["low", "high"]
    | Annotated[tuple[Index, ...], Field(max_length=limits.DOLA_LAYERS, fail_fast=True)],
    should_be(f'"low", "high" or a list of at most {limits.DOLA_LAYERS} layers'),
]
MaxTokens = Annotated[Annotated[int, Field(ge=0, le=limits.INT64)] | None, _NO_CAP]
PositiveMaxTokens = Annotated[Annotated[int, Field(ge=1, le=limits.INT64)] | None, _NO_CAP]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
# Clients have more than one way to switch these off, and Sampling has one.
_OFF = {("top_k", -1): 0, ("typical", 0): 1.0, ("seed", -1): None}


class Options(Body):
    model: str | None = None
    """Any name, or none, gets the loaded model."""
    temperature: float | None = Field(None, ge=0, le=100)
    """0 is greedy."""
    top_k: int | None = Field(None, ge=-1, le=limits.INT32)
    """-1 or 0 turns it off."""
    top_p: _Fraction | None = None
    min_p: _Fraction | None = None
    typical: _Fraction | None = Field(None, validation_alias=AliasChoices("typical", "typical_p"))
    """Also `typical_p`. 0 or 1 turns it off."""
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    repetition_sustain: int | None = Field(
        None, ge=-1, le=limits.INT32, alias="token_repetition_penalty_sustain"
    )
    """The full penalty holds for this many latest tokens; -1 for all."""
    repetition_decay: int | None = Field(
        None, ge=0, le=limits.INT32, alias="token_repetition_penalty_decay"
    )
    """It then falls linearly to 1 over this many more."""
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: _LogitBias | None = None
    seed: int | None = Field(None, ge=-limits.INT64 - 1, le=limits.INT64)
    """-1 is the same as none."""
    ignore_eos: bool | None = None
    stop: _Stop = Field("", validation_alias=AliasChoices("stop", "stop_sequences"))
    """Also `stop_sequences`."""
    dola_layers: _DolaLayers | None = None
    """Decode with DoLa. An empty list turns the server's default off."""
    prompt_format: str | None = Field(None, max_length=64)
    """For a text prompt: the name of a format to wrap it in, `chat` or `none`."""

    def request_for(
        self, prompt: Chat | str | tuple[int, ...], defaults: Sampling, max_tokens: int | None
    ) -> Request:
        if self.prompt_format and isinstance(prompt, Chat):
            raise unsupported("prompt_format", "a format for one chat")
        # An empty stop string is how a form with a blank field says none.
        stop = filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)
        return Request(
            prompt,
            self._sampling(defaults),
            max_tokens,
            stop=tuple(stop),
            prompt_format=(self.prompt_format or "").strip().lower() or None,
            dola_layers=self.dola_layers,
            model=self.model,
        )

    def _sampling(self, defaults: Sampling) -> Sampling:
        names = self.model_fields_set & Sampling.__dataclass_fields__.keys()
        given = {name: getattr(self, name) for name in names}
        for (name, spelling), off in _OFF.items():
            if given.get(name) == spelling:
                given[name] = off
        return replace(defaults, **given)
