"""Both trainers evaluate and save the average, and train as they would without the callback."""

import copy
from functools import partial

import pytest
import torch
from integrations import lightning_problem, transformers_problem
from integrations.problem import assert_same_weights, loss_of, make_loader
from safetensors.torch import load_file

import nearone
from nearone.integrations import lightning, transformers

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:lightning"),
    pytest.mark.filterwarnings("ignore:.*(LeafSpec|does not have many workers)"),
    pytest.mark.filterwarnings("ignore:.*(Checkpoint directory|GPU available)"),
]
OPTIMIZERS = pytest.mark.parametrize(
    ("cls", "keywords"),
    [(nearone.AdamW, {"ema_decay": 0.8, "state_dtype": "packed"}), (nearone.ScheduleFreeAdamW, {})],
    ids=["ema", "schedule-free"],
)


def held_out_loss(model):
    return loss_of(model.net, next(iter(make_loader(8, 8)))).item()


def hugging_face(folder, cls, keywords, **options):
    options = {"eval_strategy": "steps", "eval_steps": 5, **options}
    trainer = transformers_problem.make_trainer(folder, cls, keywords, **options)
    trainer.add_callback(transformers.AverageCallback(trainer))
    return trainer


@OPTIMIZERS
def test_trainer(tmp_path, cls, keywords):
    plain = transformers_problem.make_trainer(tmp_path / "plain", cls, keywords)
    plain.train()
    plain.optimizer.optimizer.keep_average()
    (trainer := hugging_face(tmp_path, cls, keywords)).train()
    assert_same_weights(trainer.model, plain.model, exactly=True)

    saved = transformers_problem.Model()
    saved.load_state_dict(load_file(tmp_path / "checkpoint-5/averaged/model.safetensors"))
    first = next(entry for entry in trainer.state.log_history if "eval_loss" in entry)
    assert first["eval_loss"] == pytest.approx(held_out_loss(saved))

    resumed = hugging_face(tmp_path / "resumed", cls, keywords)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-5"))
    assert_same_weights(resumed.model, plain.model, exactly=True)


@OPTIMIZERS
def test_trainers_best_model_is_the_average_that_scored_best(tmp_path, cls, keywords):
    best = {"load_best_model_at_end": True, "greater_is_better": True}  # which is the first
    (trainer := hugging_face(tmp_path, cls, keywords, **best)).train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-5")
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric)


def test_trainer_sets_schedule_frees_modes_itself(tmp_path):
    make = partial(transformers_problem.make_trainer, optimizer_class=nearone.ScheduleFreeAdamW)
    (unbroken := make(tmp_path, eval_strategy="steps", eval_steps=5)).train()
    resumed = make(tmp_path / "resumed", eval_strategy="steps", eval_steps=5)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-5"))  # saved in eval mode
    assert_same_weights(resumed.model, unbroken.model)


class Validated(lightning_problem.Module):
    fails = False

    def validation_step(self, batch, batch_idx):
        vars(self)["validated"] = copy.deepcopy(self.net)  # not as a submodule
        if self.fails and not self.trainer.sanity_checking:
            raise OSError("the disk went away")


def fit(folder, module, *callbacks, **options):
    trainer = lightning_problem.make_trainer(folder, *callbacks)
    trainer.fit(module, make_loader(), make_loader(8, 8), **options)
    return trainer


@OPTIMIZERS
def test_lightning(tmp_path, cls, keywords):
    plain, module, resumed = (Validated(partial(cls, **keywords)) for _ in range(3))
    fit(tmp_path, plain).optimizers[0].keep_average()
    fit(tmp_path, module, lightning_problem.every_epoch(tmp_path), lightning.AverageCallback())
    assert_same_weights(module.net, plain.net, exactly=True)
    assert_same_weights(module.validated, plain.net, exactly=True)
    saved = torch.load(tmp_path / "epoch=1.ckpt", weights_only=True)["state_dict"]
    assert torch.equal(saved["net.0.weight"], plain.net[0].weight)

    fit(tmp_path, resumed, lightning.AverageCallback(), ckpt_path=tmp_path / "epoch=0.ckpt")
    assert_same_weights(resumed.net, plain.net, exactly=True)


def test_lightning_restores_the_weights_when_validation_fails(tmp_path):
    plain, module = (Validated(partial(nearone.AdamW, ema_decay=0.8)) for _ in range(2))
    for each, callbacks in (plain, []), (module, [lightning.AverageCallback()]):
        each.fails = True
        with pytest.raises(OSError, match="disk"):
            fit(tmp_path, each, *callbacks)
    assert_same_weights(module.net, plain.net, exactly=True)


def test_optimizer_without_an_average_is_refused_before_training(tmp_path):
    with pytest.raises(ValueError, match=r"no averaged weights in nearone.*ema_decay"):
        hugging_face(tmp_path, nearone.AdamW, {}).train()
    with pytest.raises(ValueError, match="no averaged weights in torch"):
        fit(tmp_path, Validated(torch.optim.AdamW), lightning.AverageCallback())
