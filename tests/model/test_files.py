"""The choice of files, on the layouts that repos have."""

import json
import shutil

import pytest

from colab_llm.errors import ModelError
from colab_llm.model.files import text_files, weight_files
from tests.local_engine import start

ONE, TWO = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
BINS = "pytorch_model-00001-of-00002.bin pytorch_model-00002-of-00002.bin"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


def choose(folder, names, index="", hint=None, basename=None):
    places = {f"tensor{n}": name for n, name in enumerate(index.split())}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "quantize_config.json").write_text(json.dumps({"model_file_base_name": hint}))
    return " ".join(weight_files(names.split(), folder, basename, allow_pickles=True))


@pytest.mark.parametrize(
    ("wanted", "beside", "more"),
    [
        (f"{ONE} {TWO}", "consolidated.safetensors", {"index": f"{ONE} {TWO}"}),
        (f"{ONE} {TWO}", f"consolidated.safetensors {BINS}", {}),
        (f"{ONE} {TWO}", "", {"index": ONE}),
        (f"{ONE} {TWO} mtp.safetensors", "", {"index": f"{ONE} {TWO} mtp.safetensors"}),
        (f"{ONE} {TWO}", "model-00001-of-00003.safetensors", {}),
        ("a.safetensors b.safetensors", "", {"index": "a.safetensors b.safetensors"}),
        ("output.safetensors", "cal_data.safetensors", {"index": f"{ONE} {TWO}"}),
        ("model.safetensors", "._model.safetensors adapter_model.safetensors a/b.safetensors", {}),
        ("model.safetensors", "", {"index": "../model.safetensors", "hint": "gone"}),
        ("4bit.safetensors", "8bit.safetensors", {"hint": "4bit"}),
        ("4bit.safetensors", f"{ONE} {TWO}", {"hint": "4bit", "index": f"{ONE} {TWO}"}),
        ("8bit.pt", "4bit.safetensors", {"basename": "8bit"}),
        ("v1.1.safetensors", "v1.1.pt v1.safetensors", {"basename": "v1.1.safetensors"}),
        (f"{ONE} {TWO}", "4bit.safetensors", {"basename": ONE}),
        ("llama-4bit.pt", f"{BINS} quantize_config.json", {}),
        (BINS, "training_args.bin ggml-model-q4_0.bin rng.pt", {}),
    ],
)
def test_one_variant_is_chosen(tmp_path, wanted, beside, more):
    assert choose(tmp_path, f"{wanted} {beside}", **more) == wanted


@pytest.mark.parametrize(
    ("names", "more", "message"),
    [
        (TWO, {}, f"{ONE} is missing"),
        (f"{ONE} consolidated.safetensors", {"index": f"{ONE} {TWO}"}, f"{TWO} is missing"),
        ("a.safetensors", {"index": "a.safetensors b.safetensors"}, "b.safetensors is missing"),
        ("a.safetensors b.safetensors", {}, "--model-basename one of: a, b"),
        ("a.safetensors", {"basename": "c"}, "No weights are named c.*one of: a"),
    ],
)
def test_a_missing_or_ambiguous_file_is_named(tmp_path, names, more, message):
    with pytest.raises(ModelError, match=message):
        choose(tmp_path, names, **more)


def test_an_old_tokenizers_files_come_only_where_they_are_read():
    old = ["tokenizer.model", "vocab.json", "merges.txt", "qwen.tiktoken"]
    assert text_files([*old, "README.md", "original/tokenizer.model"], with_code=False) == old
    assert text_files([*old, "tokenizer.json"], with_code=False) == ["tokenizer.json"]
    assert text_files([*old, "tokenizer.json"], with_code=True) == [*old, "tokenizer.json"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", POINTER, "is a Git LFS pointer"),
        ("tokenizer.json", POINTER, "is a Git LFS pointer"),
        ("config.json", POINTER, "is a Git LFS pointer"),
        ("model.safetensors.index.json", '{"weight_map": []}', "has no map"),
        ("model.safetensors.index.json", "[" * 100_000, "is not JSON"),
    ],
    ids=lambda text: text[:20],
)
def test_a_spoilt_file_is_named_with_the_cause(tiny, tmp_path, name, content, message):
    (shutil.copytree(tiny, tmp_path / "copy") / name).write_text(content)
    with pytest.raises(ModelError, match=f"{name} {message}"):
        start(tmp_path / "copy")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("config.json", "has no weights"),
        ("adapter_config.json", "has no adapter_model.safetensors"),
        ("params.json consolidated.safetensors", "its maker's own layout"),
        ("inner/config.json inner/model.safetensors", "Did you mean .*inner"),
    ],
)
def test_a_folder_that_is_no_model_is_explained(tmp_path, names, message):
    (tmp_path / "inner").mkdir()
    for name in names.split():
        (tmp_path / name).write_text("{}")
    with pytest.raises(ModelError, match=message):
        start(tmp_path)
