"""The server's half of an adapter: its tokenizer and its chat template."""

from pathlib import Path

from colab_llm.chat.vocabulary import Vocabulary
from colab_llm.errors import ModelError
from colab_llm.model.adapter_config import has_tokenizer


def adapters_vocabulary(adapter: Path, base: Path, trust_remote_code: bool) -> Vocabulary:
    """The base gives whichever of the two the adapter was saved without."""
    own = has_tokenizer(adapter)
    vocabulary = Vocabulary.load(adapter if own else base, trust_remote_code)
    tokenizer = vocabulary.tokenizer
    if own and not tokenizer.chat_template and has_tokenizer(base):
        tokenizer.chat_template = Vocabulary.load(base, trust_remote_code).tokenizer.chat_template
    elif not own and (template := adapter / "chat_template.jinja").exists():
        tokenizer.chat_template = template.read_text("utf-8-sig")
    return vocabulary


def require_same_tokens(name: str, own: Vocabulary, base: Vocabulary) -> None:
    """One grammar vocabulary serves a batch. A token that only pads it does no harm."""
    tokens = own.tokenizer.get_vocab().items() - base.tokenizer.get_vocab().items()
    if {word for word, _ in tokens} - {own.tokenizer.pad_token}:
        raise ModelError(
            f"The adapter {name} has added tokens. Serve it by itself, with --repo-id."
        )
