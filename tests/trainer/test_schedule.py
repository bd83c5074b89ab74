import pytest
import torch
from transformers import Trainer, TrainingArguments

from liveweights.adapters.callback import PublishCallback
from liveweights.errors import ServerUnavailable
from liveweights.gather import gather
from liveweights.trainer.schedule import Schedule
from tests.gather.wrappers import TOKENS, assert_same, collect, gathered, saved, with_lora
from tests.models import make_model


class Recorder:
    def __init__(self):
        self.versions, self.down = [], False

    def publish(self, model, version, **options):
        def deliver(specs, tensors):
            if self.down:
                raise ServerUnavailable("down")
            self.versions.append(version)
            self.weights = collect(specs, tensors)
            return version

        return gather(model, deliver, **options)


def test_every_n_steps_and_once_a_step():
    model, publisher = torch.nn.Linear(2, 2), Recorder()
    schedule = Schedule(publisher, every=3, keep=lambda name: name == "bias")
    for step in (1, 2, 3, 3, 4, 6, 7):
        model.bias.data += 1
        schedule.step(model, step)
    assert schedule.step(model, 7, now=True) == "7"
    assert publisher.versions == ["3", "6", "7"] and list(publisher.weights) == ["bias"]


@pytest.mark.parametrize(("skip", "versions"), [(True, ["0", "2", "3"]), (False, ["0", "1", "2", "3"])])
def test_unchanged_weights_are_skipped(skip, versions):
    model, publisher = with_lora(make_model("llama", 0)), Recorder()
    schedule, layer = Schedule(publisher, skip_unchanged=skip), model.model.model.layers[1].self_attn.q_proj
    schedule.step(model, 0)
    schedule.step(model, 1)
    layer.lora_B.default.weight.data.view(torch.int32)[0, 0] += 1
    schedule.step(model, 2)
    layer.set_scale("default", 0.5)
    schedule.step(model, 3)
    assert publisher.versions == versions


def test_a_failed_step_can_be_tried_again():
    model, publisher = torch.nn.Linear(2, 2), Recorder()
    schedule, publisher.down = Schedule(publisher), True
    with pytest.raises(ServerUnavailable):
        schedule.step(model, 1)
    publisher.down = False
    assert schedule.step(model, 1) == "1"


@pytest.mark.parametrize("every", [0, -1, 1.5])
def test_a_bad_interval_is_refused(every):
    with pytest.raises(ValueError, match="every"):
        Schedule(Recorder(), every)


def run_trainer(folder, resume=None, wrap=None, **arguments):
    model, publisher = make_model("llama", 0, torch.float32), Recorder()
    arguments = {
        "max_steps": 5,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "save_strategy": "no",
        **arguments,
    }
    arguments = TrainingArguments(str(folder), use_cpu=True, report_to=[], disable_tqdm=True, **arguments)
    rows = [{"input_ids": row, "labels": row} for row in TOKENS] * 10
    trainer = Trainer(model, arguments, train_dataset=rows)
    if wrap:
        trainer.accelerator.prepare_model = lambda model, **_: wrap(model)  # By itself it shards only on GPUs.
    callback = PublishCallback(publisher, every=2, trainer=wrap and trainer)
    trainer.add_callback(callback)
    trainer.train(resume)
    expected = gathered(trainer.model_wrapped) if wrap else saved(model)
    if publisher.versions:
        assert_same(publisher.weights, expected)
    return publisher.versions, callback.receipt


def test_the_callback_under_a_trainer_and_after_resuming(tmp_path):
    assert run_trainer(tmp_path, save_strategy="steps", save_steps=3) == (["0", "2", "4", "5"], "5")
    assert run_trainer(tmp_path, str(tmp_path / "checkpoint-3"), max_steps=6) == (["3", "4", "6"], "6")
    assert run_trainer(tmp_path, learning_rate=0.0) == (["0"], "0")
