import pytest

from colab_llm.model.cache_size import state_bytes
from tests.local_engine import start
from tests.model.tiny_models import HYBRID, random_model

MAMBA = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8, "mamba_d_state": 16}


@pytest.mark.once
@pytest.mark.parametrize(
    ("family", "changes"), [("qwen3_5_text", HYBRID), ("granitemoehybrid", MAMBA), ("qwen3", {})]
)
def test_the_config_tells_the_recurrent_state_that_a_loaded_model_keeps(family, changes, tmp_path):
    model = random_model(family, **changes)
    model.save_pretrained(tmp_path)
    measured = start(tmp_path)[0].runner.model.state_bytes
    assert state_bytes(model.config) == pytest.approx(measured, rel=0.01)
