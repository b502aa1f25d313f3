"""fusestep.transformers.fuse, in one process. test_same_training.py compares the weights with PyTorch's."""

import copy
import math
from unittest import mock

import pytest
import torch
import transformers

import fusestep.torch
from fusestep.transformers import fuse
from hosts.trainers import (
    VOCABULARY,
    assert_same_bits,
    assert_same_logs,
    llama,
    logged,
    optimizer_of,
    passages,
    settings,
    trainer,
)

both_ways = pytest.mark.parametrize("in_backward", [False, True], ids=["after", "in-backward"])


def trained(trainer, **arguments):
    trainer.train(**arguments)
    return trainer


def masters(trainer):
    return optimizer_of(trainer).master_weights(trainer.model)


def without_clipping(folder):
    return trainer(folder, max_grad_norm=0)


def with_checkpointing(folder):
    return trainer(folder, gradient_checkpointing=True)


def with_lora(folder, dtype=torch.float32):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(llama(dtype), config, autocast_adapter_dtype=False)
    return trainer(folder, model, max_grad_norm=0.001, label_names=["labels"], remove_unused_columns=False)


def seq2seq(folder):
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config)
    arguments = transformers.Seq2SeqTrainingArguments(**settings(folder))
    return transformers.Seq2SeqTrainer(model, arguments, train_dataset=passages())


def sft(folder):
    import datasets
    import tokenizers
    import trl

    words = tokenizers.models.WordLevel({str(token): token for token in range(VOCABULARY)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="1", pad_token="2"
    )
    dataset = datasets.Dataset.from_list([{"input_ids": row["input_ids"]} for row in passages()])
    arguments = trl.SFTConfig(**settings(folder, bf16=False))
    return trl.SFTTrainer(llama(), arguments, train_dataset=dataset, processing_class=tokenizer)


@both_ways
@pytest.mark.parametrize("make", [trainer, without_clipping, with_checkpointing, with_lora, seq2seq, sft])
def test_trainer_reads_no_gradient_and_logs_what_it_did_before(make, in_backward, tmp_path):
    stock, ours = trained(make(tmp_path)), make(tmp_path)
    assert fuse(ours, in_backward=in_backward) is ours
    with mock.patch.object(ours.accelerator, "clip_grad_norm_", side_effect=AssertionError):
        ours.train()
    assert type(optimizer_of(ours)) is fusestep.torch.AdamW
    assert_same_logs(ours, stock)
    assert min(logged(ours, "grad_norm")) > ours.args.max_grad_norm


@both_ways
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(in_backward, tmp_path):
    def make():
        plain = trainer(tmp_path, llama(torch.bfloat16), save_strategy="steps", save_steps=2)
        return fuse(plain, in_backward=in_backward, master_bits=24, moment_bits=8)

    unbroken = trained(make())
    resumed = trained(make(), resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_same_bits(masters(resumed), masters(unbroken))
    assert logged(resumed, "grad_norm") == logged(unbroken, "grad_norm")


def test_a_checkpoint_of_pytorch_s_optimizer_resumes(tmp_path):
    stock = trained(trainer(tmp_path, save_strategy="steps", save_steps=2))
    ours = trained(fuse(trainer(tmp_path)), resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_same_logs(ours, stock)


@pytest.mark.parametrize(
    "keywords, max_grad_norm, expected",
    [
        ({}, 0.5, 0.5),
        ({}, 0, math.inf),
        ({"clip_global_norm": 2.0}, 0.5, 2),
        ({"clip_tensor_norm": 1}, 0.5, None),
    ],
)
def test_the_clip_is_the_present_run_s_and_not_the_checkpoint_s(keywords, max_grad_norm, expected, tmp_path):
    trained(fuse(trainer(tmp_path, save_strategy="steps", save_steps=3), **keywords))
    resumed = fuse(trainer(tmp_path, max_grad_norm=max_grad_norm), **keywords)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert [group["clip_global_norm"] for group in resumed.optimizer.param_groups] == [expected] * 2


@both_ways
def test_other_optimizers_take_the_arguments_that_apply_to_them(in_backward, tmp_path):
    stock = trainer(tmp_path, optim="sgd", weight_decay=0)
    ours = fuse(trainer(tmp_path, weight_decay=0), fusestep.torch.SGD, in_backward=in_backward)
    assert_same_logs(trained(ours), trained(stock))
    for rule, betas in ((fusestep.rules.adamw, (0.5, 0.999)), (fusestep.rules.lion, (0.9, 0.99))):
        plain = trainer(tmp_path, max_steps=1, adam_beta1=0.5)
        ours = trained(fuse(plain, fusestep.torch.Optimizer, rule=rule, in_backward=in_backward))
        assert ours.optimizer.param_groups[0]["betas"] == betas


@both_ways
def test_each_trial_of_a_search_gets_its_own_arguments(in_backward, tmp_path):
    arguments = transformers.TrainingArguments(**settings(tmp_path, max_steps=1))
    ours = transformers.Trainer(args=arguments, model_init=lambda: llama(), train_dataset=passages())
    fuse(ours, in_backward=in_backward)
    for arguments.learning_rate in (0.5, 0.25):
        assert logged(trained(ours), "learning_rate") == [arguments.learning_rate]


def test_the_hooks_are_gone_after_a_run_that_failed(tmp_path):
    ours = fuse(trainer(tmp_path), in_backward=True)
    with mock.patch.object(ours, "log", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        ours.train()
    ours.model(torch.tensor([[1, 2]])).logits.sum().backward()
    assert all(param.grad is not None for param in ours.model.parameters())


def test_callbacks_see_unscaled_gradients_of_float16_weights(tmp_path):
    seen = []

    class Watcher(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            seen.append(fusestep.global_norm([param.grad for param in model.parameters()]))

    ours = trainer(tmp_path, llama(torch.float16))
    ours.accelerator.native_amp, ours.accelerator.scaler = True, torch.amp.GradScaler("cpu", init_scale=256)
    ours.accelerator.state._mixed_precision = "fp16"
    ours.add_callback(Watcher)
    assert logged(trained(fuse(ours)), "grad_norm") == pytest.approx(seen, rel=2.0**-24)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_save_model_writes_the_masters_and_they_load_unrounded(dtype, tmp_path):
    ours = trained(fuse(trainer(tmp_path, llama(dtype))))
    before = copy.deepcopy(ours.model.state_dict())
    ours.save_model()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_bits(loaded.state_dict(), masters(ours))
    assert (loaded.lm_head.weight != ours.model.lm_head.weight).any()
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert_same_bits(ours.model.state_dict(), before)


def test_the_save_that_precedes_an_upload_writes_the_masters_too(tmp_path):
    ours = trained(fuse(trainer(tmp_path, llama(torch.bfloat16))))
    ours.args.push_to_hub, uploaded = True, []

    def push_to_hub(**_):
        ours.save_model(_internal_call=True)
        uploaded.append(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict())

    with mock.patch.object(ours, "push_to_hub", push_to_hub):
        ours.save_model()
        ours.push_to_hub()
    assert_same_bits(uploaded, [masters(ours)] * 2)


def test_save_model_writes_an_adapter_s_masters(tmp_path):
    import safetensors.torch

    ours = trained(fuse(with_lora(tmp_path, torch.bfloat16)))
    ours.save_model()
    expected = {
        name.replace(".default", ""): value for name, value in masters(ours).items() if "lora" in name
    }
    assert_same_bits(safetensors.torch.load_file(tmp_path / "adapter_model.safetensors"), expected)


@pytest.mark.parametrize("save_only_model", [False, True])
def test_the_best_model_does_not_get_the_last_step_s_low_bits(save_only_model, tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    every_step = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "eval_steps": 1}
    ours = fuse(
        trainer(tmp_path, llama(torch.bfloat16), save_only_model=save_only_model, **best, **every_step)
    )
    history = []

    class Watcher(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            history.append(masters(ours))

    ours.add_callback(Watcher)
    step = trained(ours).state.best_global_step
    assert step < 4
    expected = history[step - 1]
    if save_only_model:
        saved = transformers.AutoModelForCausalLM.from_pretrained(ours.state.best_model_checkpoint)
        assert_same_bits(saved.state_dict(), expected)
        expected = saved.bfloat16().float().state_dict()
    assert_same_bits(masters(ours), expected)


@fusestep.rules.define()
def descent(p, g, *, step, lr):
    return (p - lr * g,)


class OwnClip(transformers.Trainer):
    def _clip_grad_norm(self, model):
        return torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, norm_type=1)


class OwnLoop(transformers.Trainer):
    def _inner_training_loop(self, **_):
        self.accelerator.clip_grad_norm_(self.model.parameters(), 1.0)


class OwnOptimizer(transformers.Trainer):
    def create_optimizer(self):
        self.optimizer = torch.optim.AdamW(self.model.parameters())


@pytest.mark.parametrize(
    "changes, keywords, error, message",
    [
        ({"kind": OwnClip}, {}, TypeError, "own _clip_grad_norm"),
        ({"kind": OwnLoop}, {}, TypeError, "own _inner_training_loop"),
        ({"optim": "adafactor"}, {}, ValueError, "adafactor"),
        ({}, {"optimizer": torch.optim.AdamW}, TypeError, "fusestep.torch"),
        (
            {"optim": "sgd", "optim_args": "momentum=0.9"},
            {"optimizer": fusestep.torch.SGD},
            ValueError,
            "optim_args",
        ),
        ({}, {"optimizer": fusestep.torch.Optimizer, "rule": descent}, ValueError, "no weight_decay"),
        ({}, {"weight_decay": 0.1}, ValueError, "TrainingArguments"),
        ({}, {"moment_bit": 8}, TypeError, "moment_bit"),
        ({}, {"moment_bits": 7}, ValueError, "moment_bits"),
        ({}, {"clip_global_norm": 0}, ValueError, "clip_global_norm"),
        ({}, {"in_backward": "False"}, TypeError, "in_backward"),
    ],
)
def test_a_refusal_leaves_the_trainer_as_it_was(changes, keywords, error, message, tmp_path):
    plain = trainer(tmp_path, **changes)
    before = dict(vars(plain))
    with pytest.raises(error, match=message):
        fuse(plain, **keywords)
    assert vars(plain) == before


def test_other_misuses_name_their_cause(tmp_path):
    with pytest.raises(TypeError, match=r"transformers\.Trainer"):
        fuse(llama())
    with pytest.raises(ValueError, match="fused already"):
        fuse(fuse(trainer(tmp_path)))
    with pytest.raises(ValueError, match=r"before train\(\)"):
        fuse(trained(trainer(tmp_path, max_steps=1)))
    with pytest.raises(TypeError, match="AdamW of its own"):
        fuse(trainer(tmp_path, kind=OwnOptimizer)).train()
    with (
        mock.patch.object(transformers.Trainer, "_run_epoch", lambda self: None),
        pytest.raises(TypeError, match="does not call _clip_grad_norm"),
    ):
        fuse(trainer(tmp_path))
    scaled = trainer(tmp_path)
    scaled.accelerator.scaler = torch.amp.GradScaler("cpu")
    with pytest.raises(ValueError, match="GradScaler"):
        fuse(scaled, in_backward=True)
