"""The example notebook, in a real kernel."""

import os
import sys

import httpx
import pytest

from tests.model.peft_adapters import with_tokenizer
from tests.notebook.kernel import ROOT, code_cells, started


@pytest.mark.slow
def test_the_example_serves_what_it_has_trained(tmp_path):
    with_tokenizer(tmp_path / "base")
    cells = code_cells(ROOT / "notebooks" / "train_and_serve.ipynb", base=tmp_path / "base")
    environment = {**os.environ, "COLAB_LLM_PORT": "0", "PYTHONPATH": str(ROOT)}
    with started(sys.executable, tmp_path, environment | {"COLAB_LLM_DTYPE": "float32"}) as kernel:
        run = kernel.run_all(cells)
        assert run.error is None
        url, key = kernel.evaluate("[server.url, server.invites()[0].key]")
        assert key not in run.outputs
        asked = [{"role": "user", "content": "Who are you?"}]
        body = {"messages": asked, "max_tokens": 1, "temperature": 0, "logprobs": True}
        headers = {"Authorization": f"Bearer {key}"}
        answer = httpx.post(f"{url}/v1/chat/completions", json=body, headers=headers, timeout=60)
        inputs = f"{asked}, add_generation_prompt=True, return_tensors='pt', return_dict=True"
        tokens = f"tokenizer.apply_chat_template({inputs})['input_ids'].to(device)"
        best = kernel.evaluate(f"model({tokens}).logits[0, -1].log_softmax(0).max().item()")
        [token] = answer.json()["choices"][0]["logprobs"]["content"]
        assert token["logprob"] == pytest.approx(best, abs=0.02)
        assert kernel.run("server.stop()").error is None
