"""Tiny random models that see, against transformers' whole model."""

import json
import random
import threading
from dataclasses import replace

import PIL.Image
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from colab_llm.backends.images import read_image
from colab_llm.chat.images import ImageLayouts
from colab_llm.chat.prompts import Prompts
from colab_llm.chat.template import ChatTemplate
from colab_llm.chat.vocabulary import Vocabulary
from colab_llm.engine.messages import Cancel
from colab_llm.errors import RequestError
from colab_llm.generation import Chat, Media, Message, Request, ToolCall
from colab_llm.hub.gpus import GPUS
from colab_llm.hub.plan import plan_model
from colab_llm.model.image_processing import VISION_FAMILIES, open_picture, read_processor
from colab_llm.settings import Settings
from tests.api.fields.test_images import encoded, saved
from tests.local_engine import job, run, start, start_on_gpu, tokens
from tests.model.tiny_models import GEMMA4, HYBRID, MIXED, random_multimodal, tiny_config

NAMED = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
NAMED |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
SPECIAL = ["<pad>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
SPECIAL += [*NAMED.values(), "<image_soft_token>", "<|image|>", "<|video|>"]
SPECIAL += ["[IMG]", "[IMG_BREAK]", "[IMG_END]", "<image>", "<fake_token_around_image>"]
SPECIAL += ["<end_of_utterance>"]
WORDS = [*SPECIAL, "\n", *map(chr, range(32, 127))]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}"
    "{% endif %};{% endfor %}assistant:"
)
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2, "image_size": 64, "patch_size": 4, "initializer_range": 0.3}
QWEN = {"hidden_size": 16, "intermediate_size": 16, "depth": 2, "num_heads": 2, "patch_size": 4}
QWEN |= {"out_hidden_size": 64, "initializer_range": 0.3}
QWEN_IMAGES = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4}
QWEN_IMAGES |= {"size": {"shortest_edge": 64, "longest_edge": 10**6}}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e2, "mrope_section": [4, 2, 2]}}
PARTIAL = {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
# What an image's tokens see in the last layer changes no answer, so each kind comes earlier too.
FOUR_LAYERS = {"num_hidden_layers": 4, "layer_types": MIXED["layer_types"] * 2}
BOTH_WAYS = {"use_bidirectional_attention": "vision", "pad_token_id": 0}
# The text side and its changes, the tower, the whole config's changes, the processor's files.
FAMILIES = {
    "qwen2_5_vl": ("qwen2_5_vl_text", MROPE, QWEN | {"window_size": 16}, {}, QWEN_IMAGES, {}),
    "qwen3_vl": (
        *("qwen3_vl_text", MROPE, QWEN | {"deepstack_visual_indexes": [0, 1]}),
        *({}, QWEN_IMAGES, {}),
    ),
    "qwen3_5": (
        "qwen3_5_text",
        HYBRID | {"rope_parameters": MROPE["rope_parameters"] | PARTIAL},
        *(QWEN, {}, QWEN_IMAGES, {}),
    ),
    "gemma3": (
        *("gemma3_text", FOUR_LAYERS, TOWER, {"mm_tokens_per_image": 64}),
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 64, "width": 64}},
        {"image_seq_length": 64},
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4 | BOTH_WAYS | {"global_head_dim": 32},
        TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 64},
        {},
        {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "max_soft_tokens": 70},
        {},
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        FOUR_LAYERS | BOTH_WAYS | {"global_head_dim": 32, "sliding_window": 80},
        {"patch_size": 4, "mm_embed_dim": 16, "output_proj_dims": 16, "initializer_range": 0.3},
        {},
        {"image_processor_type": "Gemma4UnifiedImageProcessor", "patch_size": 4}
        | {"max_soft_tokens": 70},
        {},
    ),
    **{
        f"mistral3 on {text}": (
            *(text, {}, TOWER | {"head_dim": 8, "image_size": 128}, {}),
            {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 128}},
            {"patch_size": 4, "spatial_merge_size": 2},
        )
        for text in ("mistral", "ministral3")
    },
    "idefics3": (
        *("llama", {}, TOWER, {"scale_factor": 4}),
        {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 128}}
        | {"max_image_size": {"longest_edge": 64}},
        {"image_seq_len": 16},
    ),
}


def noise(seed, size=(56, 40)):
    picture = PIL.Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))
    return read_image(Media("image", "", encoded(saved(picture))))


class Seeing:
    """A model on disk, transformers' copy of it, and our engine and prompts."""

    def __init__(self, name, folder, **options):
        text, changes, tower, outer, images, processor = FAMILIES[name]
        self.family = VISION_FAMILIES[family := name.split()[0]]
        token = "<image_soft_token>" if family == "gemma3" else self.family.markup[1]
        characters = Tokenizer(models.BPE({word: at for at, word in enumerate(WORDS)}, []))
        characters.pre_tokenizer, characters.decoder = (
            pre_tokenizers.Split("", "isolated"),
            decoders.Fuse(),
        )
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=characters,
            pad_token="<pad>",
            model_specific_special_tokens=NAMED | {"image_token": token},
            chat_template=TEMPLATE.replace("IMAGE", "".join(self.family.markup)),
        )
        tokenizer.add_tokens(SPECIAL, special_tokens=True)
        outer = outer | {"image_token_id": WORDS.index(token)}
        self.model = random_multimodal(family, tiny_config(text, **changes), tower, **outer)
        for weight in self.model.parameters():  # Gemma 3's projector starts at zero
            weight.data += 0 if weight.any() else torch.randn_like(weight) * 0.2
        self.model.save_pretrained(folder)
        self.folder = folder
        (folder / "preprocessor_config.json").write_text(json.dumps(images))
        (folder / "processor_config.json").write_text(json.dumps(processor))
        self.engine, ready = start(folder, **options)
        assert ready.sees, ready.notes
        vocabulary = Vocabulary(tokenizer)
        layouts = ImageLayouts(folder, *ready.sees, vocabulary, ready.context)
        template = ChatTemplate(vocabulary)
        self.prompts = Prompts(vocabulary, 512, 200, False, template, layouts=layouts)
        self.processor = read_processor(folder, self.family, tokenizer)

    def job(self, number, *parts, **more):
        prompt = self.prompts.encode(Request(Chat((Message("user", parts),))))
        return job(number, prompt.tokens, 4, images=prompt.images, logprobs=0, **more)

    def assert_follows(self, parts, outputs, tolerance=2e-3):
        assert_gives(self.expected(parts), outputs, tolerance)

    @torch.no_grad()
    def expected(self, parts):
        markup = "".join(self.family.markup)
        text = "".join(part if isinstance(part, str) else markup for part in parts)
        pictures = [
            open_picture(part.data, (56, 40)) for part in parts if not isinstance(part, str)
        ]
        inputs = self.processor(
            text=[f"user:{text};assistant:"], images=[pictures], return_tensors="pt"
        )
        made = self.model.generate(
            **inputs,
            max_new_tokens=4,
            do_sample=False,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.cat(made.logits).log_softmax(1).max(1)


def assert_gives(best, outputs, tolerance):
    assert tokens(outputs) == best.indices.tolist()
    got = [output.score.logprob for output in outputs]
    assert got == pytest.approx(best.values.tolist(), abs=tolerance)


ONE, TWO = noise(1), noise(2)
# The second image lies across the end of the first chunk of 256 tokens.
LONG = ("Is ", ONE, " like " + "so " * 48, TWO, "?")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Seeing("qwen3_vl", tmp_path_factory.mktemp("qwen"))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_answers_as_transformers_does(tmp_path, name):
    if name == "gemma4_unified":
        pytest.importorskip("torchvision")  # its images have no processor on Pillow alone
    seeing, short = Seeing(name, tmp_path), (TWO, "What?")
    seeing.engine.scheduler.chunk = 50  # so that chunks end inside images, where they may
    answers = run(seeing.engine, seeing.job(0, *LONG), seeing.job(1, *short))
    seeing.assert_follows(LONG, answers[0])
    seeing.assert_follows(short, answers[1])
    [again] = run(seeing.engine, seeing.job(2, *LONG[:2], "!"))  # from a prefix inside the image
    seeing.assert_follows((*LONG[:2], "!"), again)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_the_cpus_own_kernels_do_so_too(tmp_path, name):
    seeing = Seeing(name, tmp_path, dtype="auto")
    seeing.assert_follows(LONG, run(seeing.engine, seeing.job(0, *LONG))[0], 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "qwen3_vl", "qwen3_5"])
def test_a_gpu_does_so_too(request, tmp_path, name):
    seeing = Seeing(name, tmp_path)
    expected = seeing.expected(LONG)  # first, since the simulated T4 cannot follow its vmap
    request.getfixturevalue("gpu")
    engine, ready = start_on_gpu(tmp_path)
    assert ready.level == "graphs"
    assert_gives(expected, run(engine, seeing.job(0, *LONG))[0], 0.05)


def test_a_second_turn_is_neither_encoded_nor_computed_again(qwen):
    run(qwen.engine, qwen.job(0, image := noise(3), "What is this?"))
    encoded_before = qwen.engine.images.encoded
    [outputs] = run(qwen.engine, qwen.job(1, image, "What is this? And why?"))
    assert qwen.engine.images.encoded == encoded_before and outputs[0].cached_tokens >= 48


def test_two_images_never_share_a_prefix(qwen):
    run(qwen.engine, qwen.job(0, noise(4), "What is this?"))
    [outputs] = run(qwen.engine, qwen.job(1, noise(5), "What is this?"))
    assert outputs[0].cached_tokens == 0


def test_two_keys_never_share_an_encoding(qwen):
    before = qwen.engine.images.encoded
    run(qwen.engine, *(qwen.job(n, noise(6), caller=key) for n, key in enumerate("aab")))
    assert qwen.engine.images.encoded == before + 2


@torch.inference_mode()
def test_other_answers_go_on_while_an_image_is_encoded_and_it_can_be_cancelled(qwen, monkeypatch):
    engine, released, tower = qwen.engine, threading.Event(), qwen.engine.images._tower
    monkeypatch.setattr(tower, "encode", lambda p, f=tower.encode: released.wait(60) and f(p))
    engine.receive([qwen.job(0, noise(7))])
    engine.receive([job(1, [30, 31], 2)])
    assert [output.id for _ in range(2) for output in engine.step()] == [1, 1]
    engine.receive(Cancel(0))
    released.set()
    while not engine.idle:
        assert engine.step() == []


def test_an_image_that_fails_ends_its_own_request_alone(qwen):
    bad = qwen.job(0, noise(8))
    bad = replace(bad, images=(replace(bad.images[0], size=(8, 8)),))
    failed, sound = run(qwen.engine, bad, qwen.job(1, noise(9)))
    assert [output.finish for output in failed] == ["image"] and len(tokens(sound)) == 4


def test_a_large_image_is_scaled_to_a_quarter_of_the_context(qwen):
    [image] = qwen.job(0, noise(10, (400, 300))).images
    assert 100 < len(image.positions) <= 128


def test_an_image_too_narrow_for_the_model_is_refused(qwen):
    with pytest.raises(RequestError, match="shape"):
        qwen.job(0, noise(11, (900, 2)))


def test_images_in_results_and_typed_tokens_keep_their_places(qwen):
    call = Message("assistant", "", (ToolCall("a", "look", "{}"),))
    turns = (Message("user", (ONE, "<|image_pad|>")), call, Message("tool", (TWO,), answers="a"))
    prompt = qwen.prompts.encode(Request(Chat(turns)))
    assert [each.image for each in prompt.images] == [ONE, TWO]
    starts = [prompt.tokens[each.positions[0] - 1] for each in prompt.images]
    assert starts == [WORDS.index("<|vision_start|>")] * 2


def test_a_tower_that_overflows_float16_computes_in_float32(tmp_path):
    encoder = Seeing("qwen2_5_vl", tmp_path).engine.images
    encoder._may_run.set()
    tower = encoder._tower
    tower._model.visual.blocks[-1].mlp.down_proj.weight.data.fill_(6e4)
    picture = open_picture(ONE.data, (56, 40))
    expected = tower.encode(picture).embeddings
    with torch.inference_mode():
        tower._model, tower._dtype = tower._model.half(), torch.float16
    assert torch.allclose(tower.encode(picture).embeddings, expected, atol=0.05, rtol=0.02)


def test_a_tower_counts_in_the_plan_and_is_left_out_if_only_the_rest_fits(qwen):
    def plan(free, **options):
        settings = Settings.parse(repo_id=qwen.folder, **options)
        return plan_model(settings, replace(GPUS["T4"], memory=free), torch.float16)

    assert "vision tower" in dict(plan(10**10).rows)
    assert not plan(10**10, images=False).fit.sees
    tight = plan(12 * 10**8)
    assert not tight.fit.sees and "fits only without its vision tower" in " ".join(tight.notes)


def test_gemmas_images_are_never_split_when_blocks_run_short(tmp_path):
    seeing = Seeing("gemma3", tmp_path, cache_tokens=400)
    seeing.engine.scheduler.chunk = 40
    asked = [("x" * length, image, "?", TWO) for length in (3, 30, 55) for image in (ONE, TWO)]
    answers = run(
        seeing.engine, *(seeing.job(n, *parts, caller=str(n % 3)) for n, parts in enumerate(asked))
    )
    for parts, outputs in zip(asked, answers, strict=True):
        seeing.assert_follows(parts, outputs)
