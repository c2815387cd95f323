"""The one set of options behind the command line, `serve()` and the COLAB_LLM_* variables."""

import difflib
import os
import re
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote, urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from colab_llm.errors import SettingsError
from colab_llm.generation import DolaLayers

Level = Literal["graphs", "eager", "dequantize", "numba", "torch"]
Precision = Literal["auto", "float16", "bfloat16", "float32"]

SHORTEST_KEY = 16
SECRETS = ("api_key", "upstream_key")  # these have no flag: others can read a command line
# The names that containers for GGML and GPTQ models are set up by. Ours win over them.
_CONTAINER_VARIABLES = {
    "repo_id": "DEFAULT_MODEL_HG_REPO_ID",
    "revision": "DEFAULT_MODEL_HG_REPO_REVISION",
    "model_file": "DEFAULT_MODEL_FILE",
    "max_seq_len": "CONTEXT_LENGTH",
    "gpu_layers": "GPU_LAYERS",
}
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def _items(value: object) -> object:
    if not isinstance(value, str):
        return value
    inner = re.sub(r"^[\[(]([^\])]*)[\])]$", r"\1", value)  # a Python list, but no IPv6 address
    return tuple(filter(None, (item.strip(" '\"") for item in re.split("[,\r\n]", inner))))


def _unwrapped(value: object) -> object:
    """Without a paste's spaces and unseen marks, or the quotes that an env file leaves on."""
    if not isinstance(value, str):
        return value
    text = value.strip().strip("\ufeff\u200b").strip()
    return re.sub(r"""^(["'])([^"']*)\1$""", r"\2", text)


def _layers(value: object) -> object:
    word = str(value).lower()
    return word if word in ("low", "high") else _items(word)


def _duration(value: object) -> object:
    if isinstance(value, timedelta):
        return value
    part = r"(\d+(?:\.\d+)?) *(d|h|m|s)(?:ays?|ours?|rs?|in(?:ute)?s?|ec(?:ond)?s?)? *"
    if not re.fullmatch(f"(?:{part})+", text := str(value).strip().lower()):
        raise ValueError("give a number and its unit: d, h, m or s")
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(part, text))


def _in_its_home(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError("no user has that home folder; write ~/ for your own") from None


_List = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_items)]
_Layers = Annotated[DolaLayers, NoDecode, BeforeValidator(_layers)]
Duration = Annotated[timedelta, BeforeValidator(_duration), Field(gt=timedelta(0))]
_AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_UserPath = Annotated[Path, AfterValidator(_in_its_home)]
_HUB_URL = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/"
    r"(?P<repo>[^/?#]+(?:/(?!(?:tree|blob|resolve)/)[^/?#]+)?)"
    r"(?:/(?:tree|blob|resolve|commit)/(?P<revision>(?:refs/pr/)?[^/?#]+))?"
    r"(?:/(?P<gguf>[^?#]+\.gguf)(?:[?#].*)?|[/?#].*)?",
    re.IGNORECASE,
)
_TAGGED = re.compile(r"(\w[\w.-]{0,95}/[\w.-]{1,96}):([\w.-]{1,128})", re.ASCII)


def _named_by(pasted: str) -> dict[str, str]:
    """The options that a Hub URL stands for, or the REPO:BRANCH or REPO:QUANT of a model card."""
    named = {"repo_id": pasted}
    if url := _HUB_URL.fullmatch(pasted):
        found = {"repo_id": url["repo"].removesuffix(".git"), "revision": url["revision"]}
        found["model_file"] = url["gguf"]
        named = {name: unquote(value) for name, value in found.items() if value}
    if (tagged := _TAGGED.fullmatch(named["repo_id"])) and not Path(tagged[0]).exists():
        repo, tag = tagged.groups()
        named |= {"repo_id": repo, "model_file" if "gguf" in repo.lower() else "revision": tag}
    return named


def repo_and_revision(pasted: str) -> tuple[str, str | None]:
    named = _named_by(pasted)
    return named["repo_id"], named.get("revision")


def _named_paths(value: Any) -> object:
    """From NAME=PATH items, or a mapping. A path alone is named after its last part."""
    named: dict[str, tuple[str, str]] = {}
    items: Any = value.items() if isinstance(value, dict) else _items(value)
    for item in items if isinstance(items, Iterable) else [items]:
        if isinstance(item, str | os.PathLike):
            name, equals, path = os.fspath(item).partition("=")
            item = (name, path) if equals else (Path(repo_and_revision(name)[0]).name, name)
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise ValueError("give each as NAME=PATH")
        name, path = (str(_unwrapped(str(each))) for each in item)
        if not (path and re.fullmatch(r"\w[\w./:-]{0,127}", name)):
            raise ValueError("give each as NAME=PATH, with letters, digits and ./:-_ in the name")
        if name.casefold() in named:
            raise ValueError("two of them have one name")
        named[name.casefold()] = name, path
    return tuple(named.values())


_Adapters = Annotated[tuple[tuple[str, str], ...], NoDecode, BeforeValidator(_named_paths)]


def default_state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "colab_llm").expanduser()


def _default_log_file() -> Path:
    return default_state_folder() / "server.log"


class _Options(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    log_file: _UserPath = Field(default_factory=_default_log_file)
    """Default: colab_llm/server.log under XDG_STATE_HOME, or under ~/.local/state."""

    @model_validator(mode="before")
    @classmethod
    def _read_as_pasted(cls, given: dict[str, Any]) -> dict[str, Any]:
        return cls._tidy(given)

    @classmethod
    def _tidy(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A blank means unset."""
        given = {name: _unwrapped(value) for name, value in given.items()}
        return {name: value for name, value in given.items() if value not in ("", None)}

    @field_validator(*SECRETS, check_fields=False)
    @classmethod
    def _fits_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        if key and not re.fullmatch(r"[!-~]+", key.get_secret_value()):
            raise ValueError("use ASCII letters, digits and punctuation, with no space")
        return key

    @classmethod
    def parse(cls, **options: Any) -> Self:
        """Raises SettingsError, echoing no value."""
        if unknown := options.keys() - cls.model_fields.keys():
            name = min(unknown)
            close = difflib.get_close_matches(name.lower(), cls.model_fields, 1)
            hint = f"Did you mean {flag(close[0])}?" if close else "--help lists the options."
            raise SettingsError(f"Unknown option {flag(name)}. {hint}")
        try:
            return cls(**{name: v for name, v in options.items() if v not in ("", None)})
        except ValidationError as error:
            fault = error.errors()[-1]
            reason = fault["msg"].removeprefix("Value error, ")
            if not fault["loc"]:
                raise SettingsError(f"The options disagree: {reason}. Give one of them.") from None
            name = str(fault["loc"][0])
            variables = filter(None, [f"COLAB_LLM_{name.upper()}", _CONTAINER_VARIABLES.get(name)])
            where = ", ".join(variables)
            raise SettingsError(
                f"Bad value for {where if name in SECRETS else f'{flag(name)} ({where})'}: "
                f"{reason}. {cls.model_fields[name].description}"
            ) from None


class ModelSettings(_Options):
    """Which model is served, and how. A switch replaces these, and they reach the engine."""

    repo_id: str | None = None
    """A Hub id or URL, a folder or a GGUF file. Default: Qwen3-8B-AWQ, or SmolLM2 on a CPU."""
    revision: str | None = None
    """The branch, tag or commit to download."""
    base_model: str | None = None
    """The base for an adapter in --repo-id, such as a quantized edition. Default: its own."""
    adapters: _Adapters = ()
    """LoRA adapters to serve beside the model: NAME=PATH, with commas. PATH may be a Hub id."""
    model_basename: str | None = None
    """The weights file without its extension, where a repo holds several variants."""
    safetensor: bool = True
    """With false, .bin and .pt weights are allowed too. They are read as tensors only."""
    trust_remote_code: bool = False
    """Let the repo's own Python code run, where its model or tokenizer needs that."""
    model_type: Annotated[str | None, _AnyCase] = None
    """The family (llama, mpt, falcon...), where the model's config does not say."""
    quantize: Annotated[Literal["auto", "4bit", "none"], _AnyCase] = "auto"
    """4bit packs an unquantized model as it loads; auto does so if it would not fit otherwise."""
    max_seq_len: int | None = Field(None, ge=16)
    """The context in tokens. Default: the model's own, or as much of it as fits."""
    compress_pos_emb: float | None = Field(None, ge=1)
    """Divide positions by this, for a model tuned so. Default: as the model's config says."""
    thinking: bool = False
    """Let a reasoning model think when a request does not say."""
    prompt_format: str | None = None
    """A format's name or a Jinja file, for chats. Default: the model's own, else by its name."""
    raw_prompt_format: Annotated[str | None, _AnyCase] = None
    """A format's name, or chat for the chats' one, to wrap the prompts of raw-text routes in."""
    dola_layers: _Layers = ()
    """low, high or layers such as 0,2,4: decode with DoLa when a request does not say."""
    embedding_model: str | None = None
    """A sentence-transformers model for /v1/embeddings, as a Hub id or a folder."""
    rerank_model: str | None = None
    """A cross-encoder for /v1/rerank, as a Hub id or a folder."""
    images: bool = True
    """With false, a model that sees is served as text only, which leaves more memory."""
    device: Annotated[str, _AnyCase] = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """auto, cpu, cuda or cuda:N."""
    dtype: Annotated[Precision, _AnyCase] = "auto"
    """auto, float16, bfloat16, or float32 for exact checks."""
    kernels: Annotated[Literal["auto"] | Level, _AnyCase] = "auto"
    """auto takes the fastest level that passes: graphs, eager, dequantize, numba or torch."""
    cache_tokens: int | None = Field(None, ge=16)
    """A cap on the KV cache, in tokens. Default: the memory left on a GPU, 2 GB on a CPU."""
    kv_cache: Annotated[Literal["auto", "8bit"], _AnyCase] = "auto"
    """8bit nearly doubles the tokens that the cache holds, at a small cost in accuracy."""
    speculate: bool = True
    """Speculative decoding: verify several draft tokens in one step. It changes no answer."""
    draft_model: str | None = None
    """A small model with the same tokenizer to propose draft tokens, as a Hub id or a folder."""
    engine: Annotated[Literal["auto", "vllm"], _AnyCase] = "auto"
    """auto is our own engine, or llama.cpp for a GGUF model; vllm spreads a model over GPUs."""
    replicas: int = Field(1, ge=1, le=64)
    """Run our engine this many times, once on each GPU."""
    upstream: _List = ()
    """URLs of OpenAI-compatible servers to share, with commas, in place of a model."""
    upstream_slots: int | None = Field(None, ge=1, le=4096)
    """How many answers each other server or engine works on at once. Default: by its kind."""
    model_file: str | None = None
    """The GGUF file of the repo. Default: the best quantization that fits."""
    gpu_layers: int | None = Field(None, ge=0)
    """How many layers of a GGUF model go on the GPU. Default: as many as fit."""
    llama_server: _UserPath | None = None
    """The llama-server program. Default: the one on PATH, else llama.cpp's latest build."""
    vllm: _UserPath | None = None
    """The vllm program, in an environment of its own. Default: the one on PATH."""
    tensor_parallel_size: int | None = Field(None, ge=1)
    """For vLLM: how many GPUs share each layer. Default: all of this machine's."""
    pipeline_parallel_size: int | None = Field(None, ge=1)
    """For vLLM: how many stages share the layers."""
    ray_address: str | None = None
    """For vLLM: the Ray cluster to run on."""
    engine_args: str | None = None
    """Further arguments for vLLM or llama-server, in one quoted string."""
    upstream_key: SecretStr | None = None
    """The key of the --upstream servers."""

    @classmethod
    def _tidy(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A Hub URL names a repo, and perhaps its branch or file."""
        given = super()._tidy(given)
        for name in ("repo_id", "base_model"):
            if isinstance(given.get(name), os.PathLike):
                given[name] = os.fspath(given[name])
        # An upstream's name for its model stays as it is: Ollama's may be hf.co/REPO:QUANT.
        if isinstance(given.get("repo_id"), str) and not given.get("upstream"):
            for name, value in _named_by(given.pop("repo_id")).items():
                if given.setdefault(name, value) != value:
                    raise ValueError(f"--repo-id names {value} and {flag(name)} another")
        return given

    @field_validator("draft_model", "embedding_model", "rerank_model", mode="before")
    @classmethod
    def _as_pasted(cls, pasted: object) -> object:
        if not isinstance(pasted, str | os.PathLike):
            return pasted
        named = _named_by(os.fspath(pasted))
        if named.get("revision", "main") != "main" or "model_file" in named:
            raise ValueError("it takes no branch and no file; download that, and give its folder")
        return named["repo_id"]


class ServerSettings(_Options):
    """Where the server listens, and who may use it. These last as long as the server."""

    teammates: _List = ()
    """Names, with commas. Each gets a key and a link."""
    expires: Duration | None = None
    """Close the public URL after this long, such as 2h, 90m or 1h30m."""
    state: _UserPath | None = None
    """The key store's folder: links last as long as it does. Default: beside the default log."""
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on; 0 picks a free one."""
    tunnel: Annotated[Literal["auto", "cloudflare", "ngrok", "none"], _AnyCase] = "auto"
    """auto, cloudflare, ngrok or none. auto is Cloudflare on Colab and Kaggle, none elsewhere."""
    cloudflared: _UserPath | None = None
    """The cloudflared program. Default: the one on PATH, else Cloudflare's latest release."""
    api_key: SecretStr | None = None
    """The owner's key, of 16 characters or more. Default: a random one, which is printed."""

    @field_validator("api_key")
    @classmethod
    def _hard_to_guess(cls, key: SecretStr | None) -> SecretStr | None:
        if key and len(key) < SHORTEST_KEY:
            raise ValueError(
                f"a key this short can be guessed; use {SHORTEST_KEY} or more characters"
            )
        return key


class Settings(BaseSettings, ServerSettings, ModelSettings):
    """Both, from the options that are given, and then from the environment."""

    model_config = SettingsConfigDict(env_prefix="COLAB_LLM_")

    @property
    def of_the_model(self) -> ModelSettings:
        return ModelSettings.model_construct(
            **{name: getattr(self, name) for name in ModelSettings.model_fields}
        )

    @classmethod
    def parse(cls, **options: Any) -> Self:
        _refuse_misspelt_variables()
        return super().parse(**options)

    @classmethod
    def _tidy(cls, given: dict[str, Any]) -> dict[str, Any]:
        inherited = {name: os.environ.get(other) for name, other in _CONTAINER_VARIABLES.items()}
        if given.get("repo_id"):  # their branch and file are of their repo
            del inherited["revision"], inherited["model_file"]
        named = [(inherited | given).get(name) for name in ("repo_id", "model_file")]
        if "gguf" not in str(named).lower():  # containers set it for a GPTQ model too, to no effect
            del inherited["gpu_layers"]
        return super()._tidy(inherited | given)


def _refuse_misspelt_variables() -> None:
    """Near misses alone: clients and containers set other names with our prefix."""
    known = [name.upper() for name in Settings.model_fields]
    for variable in os.environ:
        name = variable.removeprefix("COLAB_LLM_")
        if name == variable or name.upper() in known:
            continue
        if close := difflib.get_close_matches(name, known, 1, 0.8):
            raise SettingsError(f"Unknown variable {variable}. Did you mean COLAB_LLM_{close[0]}?")


def parse_duration(given: str | timedelta) -> timedelta:
    try:
        return TypeAdapter(Duration).validate_python(given)
    except ValidationError:
        raise SettingsError("Bad value for expires. Give one such as 2h, 90m or 7d.") from None


def api_base_url(pasted: str) -> str:
    """What stands before /chat/completions, from a URL as people paste it. Raises ValueError."""
    if "://" not in pasted:
        is_plain = re.match(r"([^/]+:\d+|localhost|127[\d.]+)(/|$)", pasted)
        pasted = ("http://" if is_plain else "https://") + pasted
    try:
        url = urlsplit(pasted)
        has_address = url.hostname and url.port != 0
    except ValueError:  # its own words would echo the text, which may be a key
        raise ValueError("its host or port is not valid; a port is a number up to 65535") from None
    if "@" in url.netloc or url.query or url.fragment:
        raise ValueError("leave out any key or password, and all from ? or # on")
    if url.scheme not in ("http", "https") or not has_address or re.search(r"[^!-~]", pasted):
        raise ValueError("give one such as http://127.0.0.1:8000/v1")
    path = re.sub(r"/(chat/completions|completions|models)$", "", url.path.rstrip("/"))
    return f"{url.scheme}://{url.netloc.lower()}{path or '/v1'}"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
