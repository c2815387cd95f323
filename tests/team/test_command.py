"""A team's day from the command line, on the real engine, with every secret marked."""

import json
import signal

import httpx
import pytest

from tests.clients import assert_gives_expected, wait_for
from tests.command import Command
from tests.conftest import CHECKPOINTS
from tests.hub.stand_in_hub import Hub
from tests.tunnels.stand_ins import install_cloudflared, runs

OWNER, TOKEN, PROMPT = "sk-MARKED-owners-key", "hf_MARKED", "A MARKED prompt"


@pytest.mark.once
def test_the_model_changes_behind_the_same_url_and_keys_and_no_secret_is_left(tiny, tmp_path):
    second = CHECKPOINTS / "gptq-qwen2"
    hub, program = Hub(second), install_cloudflared(tmp_path)
    hub.token = TOKEN
    options = ("--teammates", "ana", "--tunnel", "cloudflare", "--cloudflared", program)
    environment = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": TOKEN}
    environment |= {"COLAB_LLM_API_KEY": OWNER, "XDG_STATE_HOME": str(tmp_path / "state")}
    with Command(tmp_path, "--repo-id", tiny, *options, **environment) as command:
        command.shown("Ready")
        [tunnel], guest = runs(program), command.shown("API key")
        link, _, ana = command.shown("Teammate").partition("/#key=")
        assert link == f"ana  {tunnel.public_url}"
        with httpx.Client(base_url=tunnel.address, auth=("", OWNER), timeout=60) as owner:
            assert owner.post("/admin/model", json={"repo_id": "team/absent"}).status_code == 400
            assert_gives_expected(tunnel.address, ana, tiny, tolerance=0.15)
            assert owner.post("/admin/model", json={"repo_id": "team/model"}).status_code == 202
            wait_for(lambda: owner.get("/health").status_code == 200)
            assert owner.get("/admin/model").json()["model"] == "team/model"
            assert_gives_expected(tunnel.address, ana, second, tolerance=0.15)
            assert owner.post("/completion", json={"text": PROMPT, "max_tokens": 2}).is_success
            too_long = owner.post("/completion", json={"text": PROMPT * 9999})
            assert too_long.status_code == 400 and owner.delete("/admin/keys/ana").is_success
            metrics = owner.get("/metrics").text
        children = command.process.children(recursive=True)
        assert sum("colab_llm.engine" in child.cmdline() for child in children) == 1
        listed = json.dumps([process.cmdline() for process in (command.process, *children)])
        assert command.end(signal.SIGINT) == 0
    hub.shutdown()
    files = [file for file in (tmp_path / "state").rglob("*") if file.is_file()]
    kept = "".join(f"{file.name}\n{file.read_text()}" for file in files)
    assert ".revoked" in kept and 'key="ana" status=200' in kept
    for text in (kept, metrics, listed, too_long.text):
        assert "MARKED" not in text and ana not in text and guest not in text
    assert "MARKED" not in command.output
