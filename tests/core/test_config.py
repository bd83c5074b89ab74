import copy
import json

import pytest
import transformers

from liveweights.core.config import differences

YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
# As transformers 4 wrote them.
FILES = {
    "plain": ("LlamaConfig", {"rope_theta": 500000, "rope_scaling": None, "rms_norm_eps": 1e-5}),
    "YaRN under its oldest key": ("LlamaConfig", {"rope_theta": 1e4, "rope_scaling": {"type": "yarn", **YARN}}),
    "an unused window": ("Qwen2Config", {"rope_theta": 1e6, "sliding_window": 4096, "use_sliding_window": False}),
    "an activation that is renamed": ("GemmaConfig", {"rope_theta": 1e4, "hidden_act": "gelu"}),
    "LongRoPE under an old name": (
        "Phi3Config",
        {
            "rope_theta": 1e4,
            "rope_scaling": {
                "type": "su",
                "long_factor": [2.0] * 48,
                "short_factor": [1.0] * 48,
                "original_max_position_embeddings": 4096,
            },
        },
    ),
    "two bases": (
        "Gemma3TextConfig",
        {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "flat, with a vision tower": (
        "Qwen2VLConfig",
        {"rope_theta": 1e6, "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}},
    ),
}


def as_5(name, fields):
    return json.loads(getattr(transformers, name)(**copy.deepcopy(fields)).to_json_string(use_diff=False))


@pytest.mark.parametrize(("name", "file"), FILES.values(), ids=FILES)
def test_the_spellings_of_transformers_4_and_5_are_equal_and_a_change_shows_in_either(name, file):
    other = file | {"rope_theta": 777.0}
    for served in (file, as_5(name, file)):
        assert [differences(served, sent, {}) for sent in (file, as_5(name, file))] == [{}, {}]
        for sent in (other, as_5(name, other)):
            assert differences(served, sent, {}) == {"rope_theta": (file["rope_theta"], 777.0)}


def test_yarn_differs_from_none_unless_the_server_overrode_the_scaling_itself():
    name, plain = FILES["plain"]
    scaling = {"rope_scaling": {"rope_type": "yarn", **YARN}}
    for sent in (plain | scaling, as_5(name, plain | scaling), as_5(name, plain) | scaling):
        assert differences(plain, sent, {}) == {"rope_scaling.rope_type": ("default", "yarn")}
        assert differences(plain, sent, scaling) == {}
        assert list(differences(plain, sent | {"rms_norm_eps": 0.1}, scaling)) == ["rms_norm_eps"]
        assert list(differences(plain, sent, {"rope_theta": 1})) == ["rope_scaling.rope_type"]


def test_what_does_not_change_the_output_is_no_difference():
    name, plain = FILES["plain"]
    trained = {"use_cache": False, "attention_dropout": 0.1, "pad_token_id": 3, "max_position_embeddings": 99}
    assert differences(as_5(name, plain), as_5(name, plain | trained), {}) == {}
    assert differences(plain, {}, {}) == differences({}, plain, {}) == {}


def test_a_vision_tower_is_compared_with_the_servers_tower():
    served = transformers.LlavaConfig().to_dict()
    assert differences(served, served["vision_config"], {}) == {}
    assert list(differences(served, served["vision_config"] | {"hidden_act": "relu"}, {})) == [
        "vision_config.hidden_act"
    ]
