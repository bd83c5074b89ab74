"""Every wrapper on two real ranks, against the checkpoint of the same model with no wrapper."""

import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, ShardingStrategy

from liveweights.core.manifest import Manifest
from liveweights.core.tensors import Spec
from liveweights.errors import UpdateRefused
from liveweights.gather import gather, in_checkpoint_layout, shards
from liveweights.trainer.schedule import Schedule
from tests.gather import wrappers
from tests.gather.ranks import Ranks
from tests.gather.wrappers import TOKENS, assert_same, checkpointed, fsdp1, fsdp2, gathered, saved, with_lora, zero
from tests.models import make_model


def two_dimensions(model):
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    return fsdp2(wrappers.tensor_parallel(model, mesh["tp"]), mesh["dp"])


def peft_units(model):
    def trained_leaf(module):
        return not list(module.children()) and getattr(getattr(module, "weight", None), "requires_grad", False)

    return fsdp1(model, lambda module: wrappers.is_layer(module) or trained_leaf(module))


WRAPPERS = {
    "ddp": wrappers.ddp,
    "compiled ddp": lambda model: torch.compile(wrappers.ddp(checkpointed(model)), backend="eager"),
    "fsdp1": fsdp1,
    "fsdp1 original": lambda model: checkpointed(fsdp1(model, use_orig_params=True)),
    "fsdp1 one unit": lambda model: fsdp1(model, lambda _: False, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP),
    "fsdp1 unsharded": lambda model: fsdp1(model, sharding_strategy=ShardingStrategy.NO_SHARD),
    "fsdp1 mixed": lambda model: fsdp1(model, use_orig_params=True, mixed_precision=MixedPrecision(torch.bfloat16)),
    "fsdp1 peft units": peft_units,
    "fsdp2": lambda model: fsdp2(checkpointed(model)),
    "fsdp2 mixed": lambda model: fsdp2(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16)),
    "hsdp": lambda model: fsdp2(model, init_device_mesh("cpu", (1, 2), mesh_dim_names=("replicate", "shard"))),
    "tp": wrappers.tensor_parallel,
    "fsdp2 over tp": two_dimensions,
    "zero2": functools.partial(zero, stage=2),
    "zero3": zero,
}
MAIN = ["ddp", "fsdp1 original", "fsdp2", "zero3"]
LORA = {
    "llama": {
        "target_modules": ["q_proj", "down_proj", "embed_tokens"],
        "modules_to_save": ["lm_head"],
        "use_rslora": True,
    },
    "qwen3": {"target_modules": ["v_proj"], "modules_to_save": ["norm"]},
    "qwen3_moe": {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
}


@pytest.fixture(scope="module")
def ranks():
    with Ranks() as ranks:
        yield ranks


def build(family, lora=False):
    model = make_model(family, 0, torch.float32, vocab_size=301, use_cache=False).train()  # Rows that split unevenly.
    return with_lora(model, **LORA[family]) if lora else model


def train(model):
    loss = model(TOKENS, labels=TOKENS).loss
    if hasattr(model, "zero_optimization"):
        model.backward(loss)
        model.step()
    else:
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1, foreach=False).step()
        model.zero_grad()
    return loss.item()


def equals_the_checkpoint(wrapper, family, lora):
    model = build(family, lora)
    expected = saved(model)
    model = WRAPPERS[wrapper](model)
    with mock.patch.object(shards, "_CPU_PART_BYTES", 30_002):
        assert_same(gathered(model), expected, atol=1e-6 * lora)
    if "compiled" not in wrapper and not (lora and family == "qwen3_moe"):
        model(TOKENS)  # With no backward pass, some parameters stay whole.
    assert_same(gathered(model), expected, atol=1e-6 * lora)


@pytest.mark.parametrize(
    ("wrapper", "family", "lora"),
    [(wrapper, "qwen3", False) for wrapper in WRAPPERS if "peft" not in wrapper]
    + [(wrapper, "deepseek_v3", False) for wrapper in MAIN]
    + [(wrapper, family, True) for wrapper in MAIN for family in LORA]
    + [("fsdp1 peft units", "qwen3", True)],
)
def test_every_rank_gets_the_checkpoint(ranks, wrapper, family, lora):
    ranks.run(equals_the_checkpoint, wrapper, family, lora)


def state_dict_equals_the_checkpoint():
    model = build("qwen3_moe")
    expected, config = saved(model), model.config.to_dict() | {"architectures": [type(model).__name__]}
    manifest = Manifest(specs={name: Spec.of(tensor) for name, tensor in expected.items()}, config=config)
    for weights in (fsdp2(model).state_dict(), model.named_parameters()):
        found = gather(weights, lambda *given: wrappers.collect(*in_checkpoint_layout(manifest, *given)))
        assert_same(found, expected)


def test_a_sharded_state_dict_with_fused_experts(ranks):
    ranks.run(state_dict_equals_the_checkpoint)


class Recorder:
    def publish(self, model, version):
        return version, gathered(model)


def trains_undisturbed(wrapper, lora):
    undisturbed = WRAPPERS[wrapper](build("llama", lora))
    expected = [train(undisturbed) for _ in range(4)]
    model, schedule = WRAPPERS[wrapper](build("llama", lora)), Schedule(Recorder())
    plain = make_model("llama", 1, torch.float32, vocab_size=301)
    for step, loss in enumerate(expected):
        version, weights = schedule.step(model, 2 * step)
        assert version == str(2 * step) and schedule.step(model, 2 * step + 1) is None
        plain.load_state_dict(weights)
        assert plain(TOKENS, labels=TOKENS).loss.item() == pytest.approx(loss, abs=1e-4)
        assert train(model) == loss
    assert expected[-1] < expected[0]


@pytest.mark.parametrize(("wrapper", "lora"), [(wrapper, True) for wrapper in MAIN] + [("fsdp1", False)])
def test_each_step_is_published_and_training_is_bit_for_bit_the_same(ranks, wrapper, lora):
    ranks.run(trains_undisturbed, wrapper, lora)


def change_on_one_rank():
    model, schedule = fsdp2(build("llama")), Schedule(Recorder())
    schedule.step(model, 0)
    if dist.get_rank() == 1:
        model.lm_head.weight.data.to_local()[-1, -1] = 5
    return schedule.step(model, 1)[1]["lm_head.weight"][-1, -1].item()


def test_a_change_in_one_shard_makes_all_ranks_publish(ranks):
    assert ranks.run(change_on_one_rank) == [5, 5]


def into_a_store(folder):
    from liveweights.store.store import Store

    model = build("qwen3_moe", lora=True)
    expected = saved(model)
    version = Schedule(Store(folder)).step(fsdp2(model), 1)
    assert_same(Store(folder).load("1"), expected, atol=1e-6)
    return version


def test_a_sharded_model_reaches_a_store(ranks, tmp_path):
    first, second = ranks.run(into_a_store, tmp_path)
    assert first == second is not None


def other_containers():
    expected = saved(build("qwen3"))
    model = fsdp2(checkpointed(build("qwen3")))
    assert_same(gathered(model.state_dict()), expected)
    assert_same(gathered(model.named_parameters()), expected)
    with pytest.raises(UpdateRefused, match="began with a whole tensor"):
        gathered(iter([("first", torch.ones(1)), *model.named_parameters()]))

    engine = zero(build("qwen3"))
    assert_same(gathered(engine.module), expected)
    assert_same(gathered(engine.named_parameters()), expected)
    with pytest.raises(UpdateRefused, match="state dict under ZeRO-3"):
        gathered(engine.state_dict())
    # The route of partitions that are quantized or on NVMe.
    held = shards.wrap(engine.module.lm_head.weight)
    held.copies = False
    assert torch.equal(held.read(), expected["model.embed_tokens.weight"])

    for original in (False, True):
        model = fsdp1(build("qwen3"), use_orig_params=original)
        with pytest.raises(UpdateRefused, match="Publish the FullyShardedDataParallel"):
            gathered(model.module)
        with FullyShardedDataParallel.summon_full_params(model):
            assert_same(gathered(model), expected)
    for parameter in model.parameters():
        parameter.data = parameter.data * 2
    assert_same(gathered(model), {name: tensor * 2 for name, tensor in expected.items()})


def test_state_dicts_pairs_and_inner_modules(ranks):
    ranks.run(other_containers)


def loaded_tensor_parallel(folder):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2))
    assert any(map(shards.is_sharded, model.parameters()))
    assert_same(gathered(model), gathered(folder))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_tensor_parallelism_of_transformers(ranks, family, tmp_path):
    make_model(family, 0, torch.float32).save_pretrained(tmp_path)
    ranks.run(loaded_tensor_parallel, tmp_path)


def under_accelerate(kind):
    import accelerate

    model = build("qwen3_moe")
    expected = saved(model)
    layers = {"auto_wrap_policy": "transformer_based_wrap", "cpu_ram_efficient_loading": False}
    with mock.patch.dict(os.environ):
        try:
            if kind == "DeepSpeedEngine":
                wrappers.import_deepspeed()
                config = wrappers.zero_config() | {"gradient_accumulation_steps": 1}
                plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)
                accelerator = accelerate.Accelerator(deepspeed_plugin=plugin)
                optimizer = accelerate.utils.DummyOptim(model.parameters())
            else:
                accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
                optimizer = torch.optim.SGD(model.parameters())
            if kind in ("FullyShardedDataParallel", "FSDPModule"):
                # Accelerate chooses FSDP only on accelerators, but its preparation also runs on a CPU.
                for state in (accelerate.PartialState(), accelerator.state):
                    state.distributed_type, state.device = accelerate.DistributedType.FSDP, torch.device("cpu")
                accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
                    fsdp_version=1 + (kind == "FSDPModule"), sync_module_states=False, **layers
                )
            model, _ = accelerator.prepare(model, optimizer)
        finally:
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert kind in [cls.__name__ for cls in type(model).__mro__]
    assert_same(gathered(model), expected)


@pytest.mark.parametrize(
    "kind", ["DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine"]
)
def test_accelerate(ranks, kind):
    ranks.run(under_accelerate, kind)


def under_trainer(folder, wrapper):
    from tests.trainer.test_schedule import run_trainer

    return run_trainer(folder, wrap=WRAPPERS.get(wrapper))


@pytest.mark.parametrize("wrapper", ["its own DDP", "fsdp1 original"])
def test_one_rank_sends_under_a_distributed_trainer(ranks, wrapper, tmp_path):
    assert ranks.run(under_trainer, tmp_path, wrapper) == [(["0", "2", "4", "5"], "5"), ([], "5")]
