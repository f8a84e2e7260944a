"""Hugging Face's Trainer, with nearone's optimizer and callback."""

import numpy as np
import pytest
import torch
from integrations.problem import CLIP, assert_same_record, assert_same_weights, read_scalars
from integrations.transformers_problem import make_trainer, watch
from transformers import TrainerCallback

import nearone
from nearone.integrations.transformers import STATE_FILE, MonitorCallback


def losses_of(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def before_step(trainer, step, action):
    """Call `action` once, when the gradient of this step is ready."""
    pending = [action]

    class Intruder(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step + 1 == step and pending:
                pending.pop()()

    trainer.add_callback(Intruder())


def fail(error):
    def action():
        raise error

    return action


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """An unbroken run's trainer, and its record's folder."""
    folder = tmp_path_factory.mktemp("whole")
    trainer = make_trainer(folder)
    watch(trainer, folder / "run")
    trainer.train()
    return trainer, folder / "run"


def test_clipped_accumulated_training_matches_torch(whole, tmp_path):
    ours, record = whole
    theirs = make_trainer(tmp_path, torch.optim.AdamW)
    theirs.train()
    assert_same_weights(ours.model, theirs.model)
    run = nearone.load_run(record)
    np.testing.assert_allclose(run.steps["loss"], losses_of(theirs), rtol=1e-5)
    np.testing.assert_allclose(run.steps["gradient_norm"], [CLIP] * 12, rtol=1e-4)
    assert run.windows[0]["layers"]["name"][0] == "net.0.weight"


def test_a_failed_run_is_closed_and_resumes_as_if_unbroken(whole, tmp_path):
    broken = make_trainer(tmp_path)
    watch(broken, tmp_path / "run")
    before_step(broken, 8, fail(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        broken.train()
    assert [window["step"] for window in nearone.load_run(tmp_path / "run").windows] == [4, 7]

    resumed = make_trainer(tmp_path, restore_callback_states_from_checkpoint=True)
    watch(resumed, tmp_path / "run")
    resumed.train(resume_from_checkpoint=True)
    assert_same_weights(resumed.model, whole[0].model, exactly=True)
    assert_same_record(tmp_path / "run", whole[1])


def test_the_state_comes_from_the_checkpoint_given_wherever_it_is(whole, tmp_path):
    resumed = make_trainer(tmp_path)
    callback = watch(resumed, tmp_path / "run")
    resumed.train(f"{whole[0].args.output_dir}/checkpoint-5")
    assert list(nearone.load_run(tmp_path / "run").steps["step"]) == list(range(6, 13))
    expected = nearone.load_run(whole[1]).windows[-1]["run"]["gradient_measure"]
    assert callback.monitor.measure("gradient") == pytest.approx(expected)


def test_a_checkpoint_of_torchs_optimizer_resumes_with_a_new_record(whole, tmp_path):
    make_trainer(tmp_path, torch.optim.AdamW).train()
    resumed = make_trainer(tmp_path)
    callback = watch(resumed, tmp_path / "run")
    resumed.train(str(tmp_path / "checkpoint-5"))
    assert_same_weights(resumed.model, whole[0].model)
    assert callback.monitor.steps == 7


def test_a_save_on_preemption_holds_the_state(whole, tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # Trainer would keep pytest's SIGTERM
    stopped = make_trainer(tmp_path, enable_jit_checkpoint=True, save_strategy="no")
    [saver] = [c for c in stopped.callback_handler.callbacks if hasattr(c, "jit_manager")]
    watch(stopped, tmp_path / "run")
    before_step(stopped, 7, lambda: setattr(saver.jit_manager, "is_checkpoint_requested", True))
    stopped.train()
    assert stopped.state.global_step == 7

    resumed = make_trainer(tmp_path)
    watch(resumed, tmp_path / "run")
    resumed.train(resume_from_checkpoint=True)
    assert_same_record(tmp_path / "run", whole[1])


def test_a_checkpoint_of_only_the_model_holds_no_state(tmp_path):
    trainer = make_trainer(tmp_path, save_only_model=True)
    watch(trainer, None)
    trainer.train()
    assert (tmp_path / "checkpoint-5").is_dir()
    assert not list(tmp_path.rglob(STATE_FILE))


def test_figures_reach_the_logger_at_its_own_steps(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "board"))
    trainer = make_trainer(tmp_path, report_to="tensorboard", logging_steps=3)
    watch(trainer, tmp_path / "run")
    trainer.train()
    scalars, steps = read_scalars(tmp_path / "board"), nearone.load_run(tmp_path / "run").steps
    sent = scalars["train/nearone/update_norm"]
    assert list(sent) == list(scalars["train/loss"]) == [3, 6, 9, 12]
    np.testing.assert_allclose(list(sent.values()), steps["update_norm"][2::3], rtol=1e-6)
    np.testing.assert_allclose(steps["loss"].reshape(4, 3).mean(1), losses_of(trainer), rtol=1e-6)


def test_loading_the_best_model_does_not_enter_the_last_window(tmp_path):
    def train(name, **options):
        trainer = make_trainer(tmp_path / name, eval_strategy="steps", eval_steps=5, **options)
        watch(trainer, tmp_path / name / "run", window=5)
        trainer.train()
        return trainer

    train("last")
    worst = {"metric_for_best_model": "loss", "greater_is_better": True}
    assert train("best", load_best_model_at_end=True, **worst).state.best_global_step == 5
    assert_same_record(tmp_path / "best/run", tmp_path / "last/run")


def test_a_skipped_step_leaves_the_loss_of_the_step_before(tmp_path):
    trainer = make_trainer(tmp_path, keywords={"max_grad_norm": CLIP}, max_grad_norm=0)
    watch(trainer, tmp_path / "run")
    before_step(trainer, 3, lambda: trainer.model.net[0].bias.grad.fill_(torch.inf))
    with pytest.warns(RuntimeWarning, match="step was skipped"):
        trainer.train()
    recorded = nearone.load_run(tmp_path / "run").steps["loss"]
    np.testing.assert_array_equal(recorded, np.delete(losses_of(trainer), 2))


def test_starting_again_with_a_smaller_batch_keeps_the_monitor(tmp_path):
    trainer = make_trainer(tmp_path, auto_find_batch_size=True, max_steps=4)
    watch(trainer, tmp_path / "run")
    before_step(trainer, 3, fail(RuntimeError("CUDA out of memory.")))
    trainer.train()
    assert list(nearone.load_run(tmp_path / "run").steps["step"]) == list(range(1, 7))


def test_the_trainer_must_come_first():
    with pytest.raises(TypeError, match=r"add_callback\(MonitorCallback\(trainer, path\)\)"):
        MonitorCallback("runs/first")


@pytest.mark.parametrize("cls", [nearone.AdamW, torch.optim.AdamW])
def test_each_steps_loss_and_norm_the_evaluations_and_the_verdict(tmp_path, cls):
    """Trainer itself logs only every fourth step here, and every step in the run beside it."""
    trainer = make_trainer(tmp_path, cls, logging_steps=4, eval_strategy="steps", eval_steps=6)
    trainer.add_callback(MonitorCallback(trainer, tmp_path / "run"))
    trainer.train()
    (each_step := make_trainer(tmp_path, cls)).train()
    steps, history = nearone.load_run(tmp_path / "run").steps, trainer.state.log_history
    for ours, theirs in ("loss", "loss"), ("unclipped_gradient_norm", "grad_norm"):
        expected = [entry[theirs] for entry in each_step.state.log_history if theirs in entry]
        np.testing.assert_allclose(steps[ours], expected, rtol=1e-4)
    evaluated = [entry["eval_loss"] for entry in history if "eval_loss" in entry]
    assert steps["eval_loss"][[5, 11]].tolist() == evaluated
    assert "eval_runtime" not in steps
    assert [entry["nearone/verdict"] for entry in history if "nearone/verdict" in entry] == [0] * 3
