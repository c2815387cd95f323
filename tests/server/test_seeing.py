"""A real model that sees, from the client's SDK to transformers' own answer."""

import openai
import PIL.Image
import PIL.ImageDraw
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from colab_llm import serve
from tests.api.fields.test_images import encoded, part, saved, user

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = {"type": "text", "text": "What shape and colour is this?"}
pytestmark = pytest.mark.slow


def test_smolvlm_gives_transformers_greedy_answer_and_keeps_the_image_for_the_next_turn():
    picture = PIL.Image.new("RGB", (640, 200), "white")
    PIL.ImageDraw.Draw(picture).ellipse((240, 20, 400, 180), "red")
    asked = [user(part(f"data:image/png;base64,{encoded(saved(picture))}"), QUESTION)]
    options = {"model": "any", "temperature": 0, "max_tokens": 16}
    with (
        serve(SMOLVLM, port=0, quiet=True) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.api_key) as sdk,
    ):
        first = sdk.chat.completions.create(messages=asked, **options)
        later = [*asked, first.choices[0].message, {"role": "user", "content": "Sure?"}]
        second = sdk.chat.completions.create(messages=later, **options)

    processor = AutoProcessor.from_pretrained(SMOLVLM)
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    text = processor.apply_chat_template(
        [user({"type": "image"}, QUESTION)], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[picture], return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    answer = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0, length:]
    expected = processor.decode(answer, skip_special_tokens=True)
    assert "red" in expected and first.choices[0].message.content.strip() == expected.strip()
    assert first.usage.prompt_tokens == length
    assert second.usage.prompt_tokens_details.cached_tokens > length - 16
