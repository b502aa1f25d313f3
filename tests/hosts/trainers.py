"""Trainers over tiny language models, built from configs."""

import torch
import transformers

VOCABULARY = 32


def llama(dtype=torch.float32):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config).to(dtype)


def passages():
    tokens = torch.randint(VOCABULARY, (32, 6), generator=torch.Generator().manual_seed(0)).tolist()
    return [{"input_ids": row, "labels": row} for row in tokens]


def settings(folder, **changes):
    return {
        "output_dir": str(folder),
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-3,
        "weight_decay": 0.1,
        "max_grad_norm": 0.25,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "none",
    } | changes


def trainer(folder, model=None, kind=transformers.Trainer, **changes):
    arguments = transformers.TrainingArguments(**settings(folder, **changes))
    return kind(model or llama(), arguments, train_dataset=passages(), eval_dataset=passages()[:2])


def optimizer_of(trainer):
    optimizer = trainer.optimizer
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def assert_same_logs(actual, expected):
    """The losses and norms of runs whose weights are a few roundings apart.

    Each is a float32 sum of fewer than 4,096 terms, which bounds how far a change of roundings can move it.
    """
    assert logged(actual, "learning_rate") == logged(expected, "learning_rate")
    for key in ("loss", "grad_norm"):
        assert len(logged(actual, key)) == actual.args.max_steps
        torch.testing.assert_close(logged(actual, key), logged(expected, key), rtol=4096 * 2.0**-24, atol=0)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
