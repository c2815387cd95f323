"""The command line: `python -m colab_llm` and `colab-llm`."""

import contextlib
import difflib
import io
import os
import re
import signal
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import fire
from pydantic.fields import FieldInfo

from colab_llm.bench import bench
from colab_llm.bench.options import BenchOptions
from colab_llm.cli.models import describe_models
from colab_llm.errors import ColabLLMError, SettingsError
from colab_llm.launch import serve
from colab_llm.settings import SECRETS, Settings, flag

USAGE = """\
Serve a quantized language model behind a public URL with a key.

Usage:
{commands}

Each option below can also be a variable: --repo-id is COLAB_LLM_REPO_ID.
COLAB_LLM_API_KEY sets the owner's key; without it a random one is printed.
COLAB_LLM_UPSTREAM_KEY, HF_TOKEN, TUNNEL_TOKEN and NGROK_AUTHTOKEN are read too."""

# An option that is not named here is listed last.
_GROUPS = {
    "Model": "repo_id revision model_basename safetensor trust_remote_code model_type quantize "
    "max_seq_len compress_pos_emb images embedding_model rerank_model",
    "Sharing": "tunnel teammates expires state host port cloudflared log_file",
    "Prompts and answers": "thinking prompt_format raw_prompt_format dola_layers",
    "Speed and memory": "device dtype kernels cache_tokens kv_cache speculate draft_model replicas",
    "Other engines and servers": "engine upstream upstream_slots model_file gpu_layers "
    "llama_server vllm tensor_parallel_size pipeline_parallel_size ray_address engine_args",
}
_LISTS = {
    **dict.fromkeys(("--teammates", "--upstream", "--dola-layers", "--users"), "commas"),
    "--engine-args": "all of them in one quoted string",
}
_GPU = (
    "Plan for a T4, P100, L4, A100, A100-80GB, H100, G4, 2xT4 or such as 24GB. "
    "Default: this machine."
)


class _Command(NamedTuple):
    run: Callable[[dict[str, str]], int]
    form: str
    purpose: str
    options: Mapping[str, FieldInfo] = {}  # its own, beside the server's


def main() -> None:
    try:
        try:
            _main(sys.argv[1:])
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # as from `| head`. Python would flush again as it exits, and complain
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)


def _main(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments) or arguments[:1] == ["help"]:
        print(help_text(*(word for word in arguments[:2] if word in _COMMANDS)))
        return  # fire's own help would echo the command line
    # These then end in a clean stop, as Ctrl-C does.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        sys.exit(_run(*parse(arguments)))
    except KeyboardInterrupt:
        sys.exit(130)
    except ColabLLMError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SettingsError) else 1)


def _run(words: list[str], options: dict[str, str]) -> int:
    name, *rest = words or ["serve"]
    if name == "notebook" and rest and "output" not in options:
        options["output"] = rest.pop()
    if name not in _COMMANDS and (close := difflib.get_close_matches(name.lower(), _COMMANDS, 1)):
        raise SettingsError(f"There is no such command. Did you mean {close[0]}?")
    if name not in _COMMANDS or rest:
        raise SettingsError(
            "A value has no option before it. A model goes after --repo-id, a list takes commas "
            f"and no spaces, and the commands are {', '.join(_COMMANDS)}."
        )
    command = _COMMANDS[name]
    fields = {**Settings.model_fields, **command.options}
    if unknown := sorted(options.keys() - fields.keys()):
        raise SettingsError(f"Unknown option {flag(unknown[0])}. {_hint(unknown[0], fields)}")
    return command.run(options)


def _hint(option: str, fields: Mapping[str, FieldInfo]) -> str:
    if option == "model":
        return "Did you mean --repo-id?"
    if option == "version":
        return "The doctor command prints the versions."
    if option.lower().endswith(("key", "token")):
        return "Keys go in the environment, and so do tokens: --help names the variables."
    if owners := [name for name, command in _COMMANDS.items() if option in command.options]:
        return f"It belongs to the {owners[0]} command."
    close = difflib.get_close_matches(option.lower(), fields.keys() - SECRETS, 1)
    return f"Did you mean {flag(close[0])}?" if close else "--help lists the options."


def parse(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The bare words and the options, as text: fire would read a revision 4.0 as a float."""
    words: list[str] = []
    options: dict[str, str] = {}

    @fire.decorators.SetParseFn(str)  # type: ignore[untyped-decorator]
    def collect(*found: str, **named: str) -> None:
        words.extend(found)
        options.update(named)

    unreadable = SettingsError("The command line cannot be read. --help shows its form.")
    arguments = list(_as_fire_reads(arguments))
    if {"-", "--"} & set(arguments):  # to fire, these start calls and flags of its own
        raise unreadable
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # its usage errors echo every argument
            fire.Fire(collect, arguments)
    except fire.core.FireExit:
        raise unreadable from None
    if secrets := sorted(options.keys() & SECRETS):
        raise SettingsError(
            f"A key on the command line is visible to all. Set COLAB_LLM_{secrets[0].upper()}."
        )
    for fields in (Settings.model_fields, *(command.options for command in _COMMANDS.values())):
        for name in options.keys() & fields.keys():
            is_bare = options[name] in ("True", "False")  # --flag or --no-flag
            if is_bare and fields[name].annotation is not bool:
                raise SettingsError(f"{flag(name)} needs a value. {fields[name].description}")
    return words, options


def _as_fire_reads(arguments: Sequence[str]) -> Iterator[str]:
    rest, seen = iter(arguments), set[str]()
    for word in rest:
        name, has_value, _ = word.replace("_", "-").partition("=")
        if name in _LISTS and name in seen:  # fire would keep the last alone
            raise SettingsError(f"{name} is there twice. Give it once, with {_LISTS[name]}.")
        seen.add(name)
        if name == "--engine-args" and not has_value:  # its value looks like a flag
            word += f"={next(rest, True)}"
        yield re.sub("^--no[-_]", "--no", word)


def help_text(*names: str) -> str:
    """Of the whole program, or of the first command named."""
    forms = {
        name: f"  colab-llm {'[serve]' if name == 'serve' else name} {command.form}"
        for name, command in _COMMANDS.items()
    }
    if names and (command := _COMMANDS[names[0]]).options:
        more = "" if names[0] == "notebook" else "\n\nThe server's options apply too: see --help."
        head = f"{forms[names[0]].strip()}\n\n{command.purpose}\n"
        return "\n".join([head, *_described(command.options)]) + more
    commands = (f"{forms[name]:<40}{command.purpose}" for name, command in _COMMANDS.items())
    lines = [USAGE.format(commands="\n".join(commands))]
    left = {name: field for name, field in Settings.model_fields.items() if name not in SECRETS}
    groups = {title: {n: left.pop(n) for n in group.split()} for title, group in _GROUPS.items()}
    for title, fields in (groups | {"More": left}).items():
        lines += [f"\n{title}:", *_described(fields)] if fields else []
    return "\n".join([*lines, "\nplan --help and bench --help give those commands' own options."])


def _described(fields: Mapping[str, FieldInfo]) -> Iterator[str]:
    for name, field in fields.items():
        plain = isinstance(field.default, str | int) and field.default != ""
        text = f"{field.description}" + (f" [{str(field.default).lower()}]" if plain else "")
        first = f"  {flag(name):<26}"
        yield textwrap.fill(
            text, 100, initial_indent=first, subsequent_indent=" " * 28, break_on_hyphens=False
        )


def _serve(options: dict[str, str]) -> int:
    with contextlib.suppress(KeyboardInterrupt):
        serve(**options).wait()  # type: ignore[arg-type]
    return 0


def _plan(options: dict[str, str]) -> int:
    gpu = options.pop("gpu", None)
    settings = Settings.parse(**options)
    from colab_llm.cli.plan import describe_plan

    print(describe_plan(settings, gpu))
    return 0


def _models(options: dict[str, str]) -> int:
    if options:
        raise SettingsError("The models command takes no options.")
    print(describe_models())
    return 0


def _bench(options: dict[str, str]) -> int:
    report = bench(**options)
    return 130 if report.interrupted else 0 if any(row.speed for row in report.rows) else 1


def _doctor(options: dict[str, str]) -> int:
    from colab_llm.cli import doctor

    return doctor.run(Settings.parse(**options))


def _notebook(options: dict[str, str]) -> int:
    from colab_llm.notebook.bundle import write_notebook

    file = options.pop("output", None)
    if options:
        raise SettingsError("The notebook command takes one file name, and no options.")
    path = write_notebook(Path(file) if file else None)
    print(f"Wrote {path}. Upload it to Colab and press Run all.")
    return 0


_COMMANDS = {
    "serve": _Command(_serve, "[options]", "Download a model, serve it and share it."),
    "models": _Command(_models, "", "List some models that fit a T4."),
    "plan": _Command(
        _plan,
        "[--gpu T4] [options]",
        "Say whether a model fits, before any download.",
        {"gpu": FieldInfo(description=_GPU)},
    ),
    "bench": _Command(
        _bench,
        "[options]",
        "Measure a model, or any OpenAI-compatible server.",
        BenchOptions.model_fields,
    ),
    "doctor": _Command(_doctor, "[options]", "Check this machine, and say what to mend."),
    "notebook": _Command(
        _notebook,
        "[FILE]",
        "Write a notebook with this package inside, for Colab.",
        {"output": FieldInfo(description="The same as FILE.")},
    ),
}
