from datetime import timedelta
from pathlib import Path

import pytest

from colab_llm.cli.main import parse
from colab_llm.errors import SettingsError
from colab_llm.settings import Settings, flag


def settings(*arguments):
    return Settings.parse(**parse(arguments)[1])


def test_flags_win_over_variables_and_those_over_defaults(monkeypatch):
    monkeypatch.setenv("COLAB_LLM_PORT", "9000")
    monkeypatch.setenv("COLAB_LLM_TUNNEL", " NGROK\r\n")
    monkeypatch.setenv("COLAB_LLM_DTYPE", "")
    got = settings("--port", "9001", "--max_seq_len=2048", "--safetensor", "False", "--thinking")
    assert (got.port, got.tunnel, got.dtype, got.host) == (9001, "ngrok", "auto", "127.0.0.1")
    assert (got.max_seq_len, got.safetensor, got.thinking) == (2048, False, True)


@pytest.mark.parametrize("revision", ["4.0", "4.00", "123e4", "007", "a,b"])
def test_a_revision_is_never_read_as_a_number(revision):
    assert settings("--revision", revision).revision == revision


@pytest.mark.parametrize(
    ("pasted", "repo_id", "revision"),
    [
        (" Qwen/Qwen3-8B-AWQ\n", "Qwen/Qwen3-8B-AWQ", None),
        ("https://huggingface.co/Qwen/Qwen3-8B-AWQ/", "Qwen/Qwen3-8B-AWQ", None),
        ("hf.co/Qwen/Qwen3-8B-AWQ?library=transformers", "Qwen/Qwen3-8B-AWQ", None),
        ("https://huggingface.co/a/b/tree/gptq-4bit-32g", "a/b", "gptq-4bit-32g"),
        ("HTTPS://HuggingFace.co/a/b/blob/main/config.json#L3", "a/b", "main"),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F7", "a/b", "refs/pr/7"),
        ("https://huggingface.co/gpt2/tree/main", "gpt2", "main"),
        ("https://huggingface.co/a/b.git", "a/b", None),
        ('"a/b-GPTQ:gptq-4bit-32g-actorder_True"', "a/b-GPTQ", "gptq-4bit-32g-actorder_True"),
        (Path("models/mine"), "models/mine", None),
    ],
)
def test_a_repo_as_people_paste_it(pasted, repo_id, revision):
    got = Settings.parse(repo_id=pasted)
    assert (got.repo_id, got.revision) == (repo_id, revision)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--repo-idd", "SECRET"], "Unknown option --repo-idd. Did you mean --repo-id?"),
        (["--port", "SECRET"], "Bad value for --port"),
        (["--tunnel", "SECRET"], "'cloudflare', 'ngrok' or 'none'"),
        (["--repo-id", "--port", "1"], "--repo-id needs a value"),
        (["--api-key", "SECRET"], "Set COLAB_LLM_API_KEY"),
        (["--compress-pos-emb", "nan"], "Bad value for --compress-pos-emb"),
        (["--repo-id", "hf.co/a/b/tree/x", "--revision", "y"], "names x and --revision another"),
        (["--repo-id", "a/b-GGUF:Q2_K", "--model-file", "y"], "--model-file another"),
        (["--teammates", "ana", "--teammates=bo"], "there twice. Give it once, with commas"),
        (["--embedding-model", "hf.co/a/b/tree/SECRET"], "takes no branch"),
        (["--no-teammates"], "--teammates needs a value"),
        (["--engine_args"], "--engine-args needs a value"),
        (["--log-file", "~SECRET/log"], "no user has that home"),
        (["SECRET", "--", "--interactive"], "cannot be read"),
    ],
)
def test_a_bad_command_line_is_explained_and_not_echoed(arguments, message, capsys):
    with pytest.raises(SettingsError, match=message) as refusal:
        settings(*arguments)
    assert "SECRET" not in f"{refusal.value}{capsys.readouterr()}"


def test_no_before_a_switch_turns_it_off():
    assert settings("--no-speculate", "--port", "1").speculate is False


def test_a_misspelt_variable_is_refused_and_a_clients_own_is_not(monkeypatch):
    for name in ("URL", "SOURCE", "BENCH_KEY", "KEY", "MODEL", "SERVICE_HOST"):
        monkeypatch.setenv(f"COLAB_LLM_{name}", "x")
    assert settings().expires is None
    monkeypatch.setenv("COLAB_LLM_EXPIRE", "2h")
    with pytest.raises(SettingsError, match="Did you mean COLAB_LLM_EXPIRES"):
        settings()


def test_a_key_is_trimmed_and_never_shown():
    got = Settings.parse(api_key=" sk-SECRET-and-long\n")
    assert got.api_key.get_secret_value() == "sk-SECRET-and-long" and "SECRET" not in repr(got)
    with pytest.raises(SettingsError, match="no space") as refusal:
        Settings.parse(api_key="SECRET with spaces")
    assert "SECRET" not in str(refusal.value)


def test_a_short_owner_key_is_refused():
    with pytest.raises(SettingsError, match=r"COLAB_LLM_API_KEY.*16 or more"):
        Settings.parse(api_key="fifteen-letters")


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("expires", "2H", timedelta(hours=2)),
        ("expires", "1 hour 30 min", timedelta(minutes=90)),
        ("teammates", " ana, bo:2 ,", ("ana", "bo:2")),
        ("teammates", "['ana', 'bo']", ("ana", "bo")),
        ("teammates", "\ufeffana\r\nbo\r\n", ("ana", "bo")),
        ("upstream", "[::1]:1,http://[::1]", ("[::1]:1", "http://[::1]")),
        ("engine_args", "--threads 4 --x 'a b'", "--threads 4 --x 'a b'"),
        ("port", '"81"', 81),
        ("draft_model", "https://huggingface.co/a/b/tree/main", "a/b"),
        ("dola_layers", "High", "high"),
        ("dola_layers", "[0, 2]", (0, 2)),
    ],
)
def test_values_as_people_type_them(monkeypatch, name, typed, value):
    assert getattr(settings(flag(name), typed), name) == value
    monkeypatch.setenv(f"COLAB_LLM_{name.upper()}", typed)
    assert getattr(settings(), name) == value


@pytest.mark.parametrize("typed", ["2", "0h", "soon", "-1h", "9" * 30 + "d"])
def test_a_duration_with_no_unit_or_no_length_is_refused(typed):
    with pytest.raises(SettingsError, match="--expires"):
        Settings.parse(expires=typed)


def test_a_containers_variables_work_and_its_file_stays_with_its_repo(monkeypatch):
    given = {"DEFAULT_MODEL_HG_REPO_ID": "a/b", "DEFAULT_MODEL_HG_REPO_REVISION": "x"}
    given |= {"DEFAULT_MODEL_FILE": "m.gguf", "CONTEXT_LENGTH": "512\r", "GPU_LAYERS": "0"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    for got, want in (
        (settings(), ("a/b", "x", "m.gguf")),
        (settings("--repo-id=c/d"), ("c/d", None, None)),
    ):
        assert (got.repo_id, got.revision, got.model_file) == want
        assert (got.max_seq_len, got.gpu_layers) == (512, 0 if got.model_file else None)


def test_a_pasted_gguf_url_names_the_file():
    got = Settings.parse(repo_id="https://huggingface.co/a/b/resolve/main/q4/m%201.gguf?download=1")
    assert (got.repo_id, got.revision, got.model_file) == ("a/b", "main", "q4/m 1.gguf")


def test_ollamas_name_for_a_gguf_names_the_file_and_stays_whole_for_an_upstream():
    got = Settings.parse(repo_id=(name := "hf.co/a/b-GGUF:Q4_K_M"))
    assert (got.repo_id, got.revision, got.model_file) == ("a/b-GGUF", None, "Q4_K_M")
    assert Settings.parse(repo_id=name, upstream="127.0.0.1:1").repo_id == name


def test_every_option_is_in_the_docs():
    page = (Path(__file__).parents[1] / "docs/options.md").read_text()
    missing = [name for name in Settings.model_fields if f"`{flag(name)}" not in page]
    assert sorted(missing) == ["api_key", "upstream_key"]
    assert "COLAB_LLM_API_KEY" in page and "COLAB_LLM_UPSTREAM_KEY" in page
