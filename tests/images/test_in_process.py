"""Compares the decode loop on tiny random vision models with each library's own uncached generation."""

import asyncio
import json
import random
import sys
from dataclasses import replace
from functools import cache
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from PIL import Image

from tailrace.engines.decode_loop import DecodeLoopEngine
from tailrace.engines.protocol import Job
from tailrace.engines.worker import RoundRobinWorker
from tailrace.errors import RequestError
from tailrace.models.config import InProcessRuntime, ModelSource
from tailrace.prompts.prompt import Media, Prompt
from tests.images.fixtures import encode_image
from tests.tiny_models import ARCHITECTURES, BASE_CONFIG, make_byte_tokenizer, save_tiny_mlx_model

pytestmark = pytest.mark.anyio

TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>", "<pad>"]
START, PAD, STOP, VIDEO, PADDING = range(258, 263)
TEXT_CONFIG = BASE_CONFIG | {"vocab_size": 263, "eos_token_id": None, "pad_token_id": PADDING}
VISION_CONFIG = {"hidden_size": 16, "intermediate_size": 16, "initializer_range": 0.3}
MOE_CONFIG = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
# SmolVLM, the remaining vision family on MLX, is tested in test_real.py.
EXTRA_MLX_FAMILIES = ("gemma3", "qwen3_5", "qwen3_5_moe", "qwen3_vl_moe")
parametrize_families = pytest.mark.parametrize(
    ("library", "family"),
    [
        *(("transformers", family) for family in ("qwen3_vl", "qwen3_5", "gemma3", "gemma4")),
        *(("mlx", family) for family in ("qwen3_vl", "gemma4")),
        *(pytest.param("mlx", family, marks=pytest.mark.exhaustive) for family in EXTRA_MLX_FAMILIES),
    ],
)


def get_placeholder(family):
    return {"gemma3": TOKENS[0], "gemma4": TOKENS[1]}.get(family, "".join(TOKENS[:3]))


def build_qwen_config(family, tokenizer):
    import transformers

    from tailrace.engines.transformers.vision import disable_video_processor

    rope = {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
    text = TEXT_CONFIG | {"rope_parameters": rope} | (MOE_CONFIG if "moe" in family else {})
    if "qwen3_5" in family:  # mlx-vlm derives the layer types from the interval
        text |= ARCHITECTURES["recurrent"][1] | {"full_attention_interval": 2}
    vision_config = VISION_CONFIG | {
        "depth": 1,
        "num_heads": 2,
        "out_hidden_size": 32,
        "patch_size": 4,
        "deepstack_visual_indexes": [0] if "vl" in family else [],
    }
    ids = {"image_token_id": PAD, "video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": STOP}
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096})
    processor = disable_video_processor(transformers.Qwen3VLProcessor)(images, tokenizer, False)
    return {"text_config": text, "vision_config": vision_config, **ids}, processor


def build_gemma_config(family, tokenizer):
    import transformers

    from tailrace.engines.transformers.vision import disable_video_processor

    text = TEXT_CONFIG | ARCHITECTURES["sliding-window"][1] | {"sliding_window_pattern": 2, "mm_tokens_per_image": 4}
    vision_config = VISION_CONFIG | {"num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        ids = {"image_token_index": PAD, "boi_token_index": START, "eoi_token_index": STOP, "mm_tokens_per_image": 4}
        processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=4)
        return {
            "text_config": text,
            "vision_config": vision_config | {"image_size": 16, "vision_use_head": False},
            **ids,
        }, processor
    text |= {"tie_word_embeddings": True}  # mlx-vlm supports only tied embeddings for Gemma 4
    text |= {"use_bidirectional_attention": "vision", "global_head_dim": 16, "hidden_size_per_layer_input": 0}
    vision_config |= {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 256}
    images = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    processor = disable_video_processor(transformers.Gemma4Processor)(
        transformers.Gemma4AudioFeatureExtractor(), images, tokenizer, False
    )
    return {
        "text_config": text,
        "vision_config": vision_config,
        "image_token_id": PAD,
        "video_token_id": VIDEO,
    }, processor


@cache
def build_tiny_model(family):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

    base_tokenizer = make_byte_tokenizer()
    base_tokenizer.add_special_tokens(TOKENS)
    named_tokens = {"boi_token": TOKENS[0], "image_token": TOKENS[1], "eoi_token": TOKENS[2]}
    named_tokens |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), TOKENS[3])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=base_tokenizer, pad_token=TOKENS[4], extra_special_tokens=named_tokens
    )
    settings, processor = (build_qwen_config if "qwen" in family else build_gemma_config)(family, tokenizer)
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, tie_word_embeddings=family == "gemma4", **settings)
    model = AutoModelForImageTextToText.from_config(config).eval()
    for weights in model.parameters():
        if weights.ndim > 1:  # Gemma's projector starts as zeros
            torch.nn.init.normal_(weights, std=0.3)
    return model, processor, base_tokenizer


def make_noise_image(seed, size=(32, 24)):
    return encode_image(Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1])))


def save_model(family, model_directory):
    model, processor, _ = build_tiny_model(family)
    for item in (model, processor.tokenizer, processor.image_processor):
        item.save_pretrained(model_directory)


def convert_to_published_layout(family, model_directory):
    """Rewrite the saved files in the vendor's layout, which mlx-vlm expects and transformers no longer writes."""
    import mlx.core as mx

    config, weights = (
        json.loads((model_directory / "config.json").read_text()),
        mx.load(model_directory / "model.safetensors"),
    )
    if "qwen3_vl" in family:
        rope = config["text_config"]["rope_parameters"]
        config["text_config"] |= {"rope_theta": rope["rope_theta"], "rope_scaling": rope, **MOE_CONFIG}
        config["vision_config"]["model_type"] = family
        weights |= {name: weights[name].swapaxes(1, 2) for name in weights if ".experts." in name}
    if family == "gemma3":
        weights = {name.replace("tower.", "tower.vision_model."): weights[name] for name in weights}
    if "gemma" in family:
        sizes = {"image_seq_length": 4} if family == "gemma3" else {"patch_size": 4, "max_soft_tokens": 70}
        (model_directory / "processor_config.json").write_text(json.dumps(sizes))
    mx.eval(weights)
    mx.save_safetensors(model_directory / "model.safetensors", weights)
    (model_directory / "config.json").write_text(json.dumps(config))


class TransformersReference:
    def __init__(self, family):
        from tailrace.engines.transformers.model_runner import TransformersModelRunner

        self.model, self.processor, _ = build_tiny_model(family)
        self.runner = TransformersModelRunner(self.model, self.processor)

    def generate(self, text, images, token_count):
        """Return the prompt length and the logprobs of the greedy output."""
        inputs = self.processor(text=[text], images=[images] if images else None, return_tensors="pt")
        options = {
            "max_new_tokens": token_count,
            "do_sample": False,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        logits = self.model.generate(**inputs, **options).logits
        return len(inputs["input_ids"][0]), [float(item.log_softmax(-1).max()) for item in logits]


class MlxReference:
    """The same weights on MLX. The reference uses a separate model instance, since tailrace mutates its own."""

    def __init__(self, family):
        import mlx.core as mx
        from mlx_vlm.utils import load_model, load_processor

        from tailrace.engines.mlx.vision import load_vision_runner

        mx.disable_compile()  # on a CPU it invokes a C++ compiler, which takes seconds
        with TemporaryDirectory() as name:
            save_model(family, model_directory := Path(name))
            convert_to_published_layout(family, model_directory)
            self.runner = load_vision_runner(model_directory, "cpu", "auto")
            self.model, self.processor = (
                load_model(model_directory),
                load_processor(model_directory, add_detokenizer=False),
            )

    def generate(self, text, images, token_count):
        from mlx_vlm.generate import generate_step
        from mlx_vlm.utils import prepare_inputs

        inputs = prepare_inputs(self.processor, images, prompts=text)
        ids, pixels, mask = (inputs.pop(name, None) for name in ("input_ids", "pixel_values", "attention_mask"))
        steps = generate_step(ids, self.model, pixels, mask, max_tokens=token_count, temperature=0, **inputs)
        return ids.shape[1], [logprobs.max().item() for _, logprobs in steps]


class VisionHarness:
    def __init__(self, library, family, slot_count=1):
        self.tokenizer, self.placeholder = build_tiny_model(family)[2], get_placeholder(family)
        worker = RoundRobinWorker(slot_count)
        self.library = worker.call_on_thread(
            lambda: {"transformers": TransformersReference, "mlx": MlxReference}[library](family)
        )
        self.library.runner.prefill_chunk = 7
        self.engine = DecodeLoopEngine(
            self.library.runner, self.tokenizer, frozenset(), cache_bytes=2**26, worker=worker
        )

    def build_prompt(self, parts):
        text = "".join(item if isinstance(item, str) else self.placeholder for item in parts)
        media = [Media("image/png", item, placeholder=self.placeholder) for item in parts if isinstance(item, bytes)]
        media = tuple(replace(item, tokens=self.engine.capabilities.vision.count_tokens(item)) for item in media)
        ids, placeholder_ids = (self.tokenizer.encode(item).ids for item in (text, self.placeholder))
        return Prompt(text, ids, media=media, placeholder_ids=placeholder_ids)

    async def assert_matches_reference(self, *parts, boundaries=()):
        """Assert that the output logprobs match the library's. Return them and the cached token count."""
        prompt = self.build_prompt(parts)
        async with self.engine.generate(Job(prompt, 3, logprobs=0, find_boundaries=lambda: boundaries)) as steps:
            steps = [step async for step in steps]
        actual = [logprob.value for step in steps for logprob in step.logprobs]
        assert actual == pytest.approx(self.get_reference_logprobs(prompt), abs=1e-3)
        return actual, sum(step.cached_tokens for step in steps)

    def get_reference_logprobs(self, prompt, token_count=3):
        images = [Image.open(BytesIO(item.data)) for item in prompt.media]
        length, logprobs = self.library.generate(prompt.text, images, token_count)
        assert length == prompt.length
        return logprobs


@pytest.fixture
async def harness(library, family):
    harness = VisionHarness(library, family)
    yield harness
    await harness.engine.aclose()


@parametrize_families
async def test_prefix_cache_distinguishes_images_of_same_size(harness):
    before, after = "Here is a picture, look: ", " What is in this one? Say."
    first, _ = await harness.assert_matches_reference(
        before,
        make_noise_image(1),
        after,
        boundaries=[len(before), harness.build_prompt([before, make_noise_image(1)]).length],
    )
    second, cached = await harness.assert_matches_reference(before, make_noise_image(2), after)
    assert second != pytest.approx(first, abs=1e-2)
    assert cached <= len(before) + 3


@parametrize_families
async def test_cached_image_is_reused_with_its_positions(harness):
    start = ["Look: ", make_noise_image(1), " and tell me all. "]
    await harness.assert_matches_reference(*start, "One", boundaries=[len(harness.build_prompt(start).token_ids)])
    await harness.assert_matches_reference("Another conversation, with no image, comes between.")
    _, cached = await harness.assert_matches_reference(
        *start, make_noise_image(2, (16, 40)), make_noise_image(2, (16, 40)), "Two"
    )
    assert cached == harness.build_prompt(start).length
    await harness.assert_matches_reference("Look: no picture at all")


@parametrize_families
async def test_prompt_may_start_and_end_with_image(harness):
    assert (await harness.assert_matches_reference(make_noise_image(1), "and", make_noise_image(2)))[
        0
    ] == pytest.approx(
        (await harness.assert_matches_reference(make_noise_image(1), "and", make_noise_image(2)))[0], abs=1e-3
    )


@parametrize_families
async def test_concurrent_image_prompts_match_reference_logprobs(library, family, caplog):
    harness = VisionHarness(library, family, slot_count=3)
    prompts = [
        harness.build_prompt(parts)
        for parts in (["Look: ", make_noise_image(1), " Say."], [make_noise_image(2, (16, 40))], ["No picture"])
    ]

    async def collect_logprobs(prompt):
        async with harness.engine.generate(Job(prompt, 12, logprobs=0)) as steps:
            return [logprob.value async for step in steps for logprob in step.logprobs]

    for prompt, actual in zip(prompts, await asyncio.gather(*map(collect_logprobs, prompts)), strict=True):
        assert actual == pytest.approx(harness.get_reference_logprobs(prompt, 12), abs=1e-3)
    assert ("run unbatched" in caplog.text) == ((library, family) == ("transformers", "qwen3_5"))
    await harness.engine.aclose()


@pytest.mark.parametrize(("library", "family"), [("transformers", "qwen3_vl"), ("mlx", "qwen3_vl")])
async def test_image_rejected_by_processor_raises_request_error(harness):
    with pytest.raises(RequestError, match="aspect ratio"):
        harness.build_prompt([make_noise_image(1, (900, 2))])


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_saved_model_loads_vision_without_torchvision(family, tmp_path):
    from tailrace.engines.transformers.model_runner import TransformersModelRunner, load_weights
    from tailrace.engines.transformers.vision import load_processor

    save_model(family, tmp_path)
    weights = load_weights(str(tmp_path), "cpu", "auto", with_vision=True)
    vision = TransformersModelRunner(weights, load_processor(str(tmp_path))).capabilities.vision
    assert vision.count_tokens(Media("image/png", make_noise_image(1), placeholder=get_placeholder(family))) > 10


@pytest.mark.parametrize(
    ("has_mlx_vlm", "reason"),
    [(False, "pip install '.[mlx-vision]'"), (True, "its family, llama, is not one of gemma3")],
)
async def test_unsupported_mlx_vision_model_loads_and_logs_reason(has_mlx_vlm, reason, tmp_path, monkeypatch, caplog):
    save_tiny_mlx_model(tmp_path)
    make_byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("{% for each in messages %}{{ each.content }}{% endfor %}")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"vision_config": {"depth": 1}}))
    if not has_mlx_vlm:
        monkeypatch.setitem(sys.modules, "mlx_vlm", None)
    engine = ModelSource(str(tmp_path), InProcessRuntime("mlx", "cpu")).load().engine
    await engine.aclose()
    assert engine.capabilities.vision is None
    assert reason in caplog.text
