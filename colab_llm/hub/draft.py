"""What `--draft-model` must be: a small model whose tokens the served one verifies."""

import filecmp

from colab_llm.errors import SettingsError
from colab_llm.hub.listing import Source
from colab_llm.model.tokenizer import read_tokenizer
from colab_llm.settings import ModelSettings

_OF_THE_SERVED_MODEL = (
    *("revision", "model_basename", "model_type", "model_file"),
    *("max_seq_len", "compress_pos_emb", "quantize", "draft_model", "embedding_model"),
    *("rerank_model", "base_model", "adapters"),
)
SHARED_TOKENS = 0.95  # of the smaller vocabulary: editions of a family add control tokens


def draft_settings(settings: ModelSettings) -> ModelSettings:
    own = {name: ModelSettings.model_fields[name].default for name in _OF_THE_SERVED_MODEL}
    return settings.model_copy(update=own | {"images": False})


def require_same_tokens(served: Source, draft: Source, trusted: bool) -> None:
    if filecmp.cmpfiles(served.folder, draft.folder, ["tokenizer.json"], shallow=False)[0]:
        return
    vocabularies = (read_tokenizer(each.folder, trusted).get_vocab() for each in (served, draft))
    small, large = sorted(vocabularies, key=len)
    if len(small.items() & large.items()) < SHARED_TOKENS * len(small):
        raise SettingsError(
            f"{draft.name} has another tokenizer than {served.name}, so it cannot propose its "
            "tokens. Give --draft-model a smaller model of the same family."
        )
