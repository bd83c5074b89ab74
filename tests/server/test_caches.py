"""Nothing that earlier weights computed reaches a later request. Expected values come from transformers."""

import base64
import io
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import Qwen2VLImageProcessor, Qwen3VLConfig, Qwen3VLForConditionalGeneration, Qwen3VLProcessor
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor

from tests.models import COMMON, make_tokenizer
from tests.server.harness import OVERLAP, PROMPT, Server, logprobs
from tests.waiting import until

MARKS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
QUESTION = "".join(MARKS[:3]) + "What is this?"
SAMPLING = {"max_new_tokens": 1, "temperature": 0}


class VisionVersion:
    """A tiny Qwen3-VL in float32. Versions differ in their vision tower only."""

    def __init__(self, folder, seed):
        tokenizer = make_tokenizer(296)
        tokenizer.add_tokens(MARKS, special_tokens=True)
        start, image, end, video = tokenizer.convert_tokens_to_ids(MARKS)
        rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
        sizes = {"hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 64, "num_position_embeddings": 16}
        config = Qwen3VLConfig(
            text_config=COMMON | {"head_dim": 16, "rope_parameters": rope},
            vision_config=sizes | {"depth": 2, "num_heads": 2, "deepstack_visual_indexes": [0]},
            vision_start_token_id=start,
            image_token_id=image,
            vision_end_token_id=end,
            video_token_id=video,
            tie_word_embeddings=False,
        )
        self.model = Qwen3VLForConditionalGeneration(config).eval()
        language, vision = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed)
        for name, tensor in self.model.state_dict().items():
            noise = torch.randn(tensor.shape, generator=vision if "visual" in name else language)
            is_scale = "norm" in name and name.endswith("weight")
            tensor.copy_(0.1 * noise + is_scale if tensor.dim() == 1 else 1.5 * noise / tensor[0].numel() ** 0.5)
        images = Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 64**2, "longest_edge": 2048**2})
        self.processor = Qwen3VLProcessor(images, tokenizer, Qwen3VLVideoProcessor())
        self.model.save_pretrained(folder)
        self.processor.save_pretrained(folder)
        self.label, self.path, self.tensors = folder.name, str(folder), load_file(folder / "model.safetensors")

    def expected(self, picture, text=QUESTION):
        with torch.no_grad():
            logits = self.model(**self.processor(text=[text], images=[picture], return_tensors="pt")).logits
        return logits[0, -1].log_softmax(-1)


def make_picture(side, seed):
    pixels = torch.randint(256, (4, 4, 3), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)
    return Image.fromarray(pixels.numpy()).resize((side, side))


def ask(server, picture, text=QUESTION):
    picture.save(file := io.BytesIO(), "png")
    image = base64.b64encode(file.getvalue()).decode()
    every_token = {"return_logprob": True, "token_ids_logprob": list(range(300))}
    return server.ok("/generate", text=text, image_data=image, sampling_params=SAMPLING, **every_token)["meta_info"]


def distance(meta, expected):
    """The largest error in the first token's distribution, in nats."""
    return (torch.tensor([row[0] for row in meta["output_token_ids_logprobs"][0]]) - expected).abs().max().item()


@pytest.fixture(scope="module")
def towers(tmp_path_factory):
    return [VisionVersion(tmp_path_factory.mktemp("vision") / label, seed) for seed, label in enumerate("ab", 1)]


@pytest.fixture(scope="module", params=[OVERLAP, pytest.param({}, marks=pytest.mark.slow)], ids=["overlap", "plain"])
def running(request, towers):
    flags = ["--mm-attention-backend=sdpa", "--skip-server-warmup", "--dtype=float32", "--chunked-prefill-size=16"]
    with Server(towers[0], *flags, "--enable-streaming-session", env=request.param) as server:
        yield server


@pytest.fixture
def vision(running, towers):
    running.ok("/continue_generation")
    running.publish(towers[0], in_flight="abort")
    yield running
    print(running.process.log()[-4000:])


def test_a_picture_is_encoded_again_after_a_commit_a_rollback_and_a_reload(vision, towers):
    a, b = towers
    picture = make_picture(64, 0)
    assert (a.expected(picture) - b.expected(picture)).abs().max() > 0.5
    assert distance(ask(vision, picture), a.expected(picture)) < 0.02
    with vision.publisher() as publisher:
        publisher.publish(b.tensors, "b")
        assert distance(ask(vision, picture), b.expected(picture)) < 0.02
        publisher.rollback()
        assert distance(ask(vision, picture), a.expected(picture)) < 0.02
        publisher.sleep(["weights"])
        publisher.wake()
        publisher.publish(b.tensors, "b")
        assert distance(ask(vision, picture), b.expected(picture)) < 0.02


def paused_inside(server, picture, text):
    """A future of an answer whose prefill, in chunks of 16 tokens, has begun and is paused."""
    answer = server.pool.submit(ask, server, picture, text)
    until(lambda: server.http.get("/get_load").json()[0]["num_tokens"] > 0)
    server.ok("/pause_generation", mode="in_place")
    return answer


@pytest.mark.parametrize("in_flight", ["keep", "retract"])
def test_a_half_prefilled_request_is_all_of_the_version_that_it_says(vision, towers, in_flight):
    b, picture, text = towers[1], make_picture(640, 1), QUESTION + " Say." * 200
    answer = paused_inside(vision, picture, text)
    vision.publish(b, in_flight=in_flight)
    vision.ok("/continue_generation")
    meta = answer.result()
    assert meta["weight_versions"] == [{"version": "b", "start": 0, "end": 1}]
    assert distance(meta, b.expected(picture, text)) < 0.02
    assert meta["num_retractions"] == 1


@pytest.mark.parametrize("in_flight", ["keep", "retract"])
def test_a_half_prefilled_request_stays_aborted(vision, towers, in_flight):
    answer = paused_inside(vision, make_picture(640, 2), QUESTION + " Say." * 200)
    vision.ok("/abort_request", abort_all=True)
    vision.publish(towers[1], in_flight=in_flight)
    vision.ok("/continue_generation")
    assert answer.result()["finish_reason"]["type"] == "abort"


def test_a_streaming_session_computes_its_history_again(vision, towers):
    changed = {name: -tensor for name, tensor in towers[0].tensors.items() if "v_proj" in name}
    model = Qwen3VLForConditionalGeneration.from_pretrained(towers[0].path)
    assert not model.load_state_dict(changed, strict=False).unexpected_keys
    session = {"id": vision.ok("/open_session", capacity_of_str_len=1000, streaming=True)}
    history, words = [], PROMPT[1:]  # A session drops the BOS of a later turn.

    def turn(tokens):
        answer = vision.generate(tokens, words, session_params=session)
        prompt = history + words
        history[:] = prompt + answer["output_ids"]
        return prompt, answer

    turn(2)
    assert turn(2)[1]["meta_info"]["cached_tokens"] > len(words)
    # A running request keeps the commit from flushing every cache.
    last, _ = vision.stream(3000)
    with vision.publisher() as publisher:
        publisher.publish(changed, "c", partial=True)
    prompt, answer = turn(2)
    expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max(-1)
    assert logprobs(answer)[0] == (expected.indices.item(), pytest.approx(expected.values.item(), abs=0.01))
    assert answer["meta_info"]["cached_tokens"] == 0
    assert turn(2)[1]["meta_info"]["cached_tokens"] > len(prompt)
    vision.ok("/abort_request", abort_all=True)
    last.result()
    vision.ok("/close_session", session_id=session["id"])


@pytest.mark.slow
def test_tensors_that_layers_derive_from_their_weights_follow_them():
    """On SGLang's own layers, outside a server: their whole models need a GPU."""
    from sglang.srt.layers.moe.topk import TopKConfig
    from sglang.srt.models.muse_spark import MuseSpark1xRouter
    from sglang.srt.models.paddleocr_vl import SiglipVisionEmbeddings

    from liveweights.server.caches import ModelCaches

    router, topk = MuseSpark1xRouter(8, 4, torch.float32), torch.nn.Module()
    topk.topk_config = config = TopKConfig(top_k=2, correction_bias=torch.zeros(4))
    grids = SiglipVisionEmbeddings(SimpleNamespace(hidden_size=8, image_size=8, patch_size=2, num_channels=3))
    caches = ModelCaches([router, topk, grids])

    def derived():
        router._build_split2()
        grid = grids.fetch_position_embedding_lfu_cache(2, 3)
        return [config.correction_bias_for_dtype(torch.bfloat16), router._split2_hi, grid]

    def fill(value):
        for weight in (config.correction_bias, router.weight, grids.position_embedding.weight):
            weight.data.fill_(value)

    fill(1)
    before = derived()
    fill(2)
    assert [tensor.mean().item() for tensor in derived()] == pytest.approx([1, 1, 1])
    caches.refresh()
    assert [tensor.mean().item() for tensor in derived()] == pytest.approx([2, 2, 2])
    # A CUDA graph holds the addresses of the first two.
    assert [tensor.data_ptr() for tensor in derived()[:2]] == [tensor.data_ptr() for tensor in before[:2]]
