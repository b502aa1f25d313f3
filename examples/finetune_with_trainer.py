"""Fine-tunes distilgpt2 on Python's documentation topics, with Hugging Face's Trainer and fusestep.

    pip install '.[transformers]'
    python examples/finetune_with_trainer.py [--steps 10] [--output DIR]

Run it by path: under `python -m`, transformers takes this repository's kernels/ for a package of its own.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerBase,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

from fusestep.transformers import fuse

MODEL = "distilbert/distilgpt2"
LEARNING_RATE = 1e-4
MAX_NORM = 1.0
SEQUENCE_LENGTH = 32


class Passages(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """The documentation topics, cut into sequences of equal length."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        text = " ".join(word for topic in topics.values() for word in topic.split())
        tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
        self._sequences = tokens.unfold(0, SEQUENCE_LENGTH, SEQUENCE_LENGTH)

    def __len__(self) -> int:
        return len(self._sequences)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {"input_ids": self._sequences[index], "labels": self._sequences[index]}


def make_trainer(steps: int, directory: str) -> Trainer:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    arguments = TrainingArguments(
        output_dir=directory,
        max_steps=steps,
        per_device_train_batch_size=2,
        learning_rate=LEARNING_RATE,
        max_grad_norm=MAX_NORM,
        weight_decay=0.01,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    return Trainer(
        model=AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        args=arguments,
        train_dataset=Passages(tokenizer),
        data_collator=default_data_collator,
        processing_class=tokenizer,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune distilgpt2 with Trainer and fusestep's AdamW.")
    parser.add_argument("--steps", type=int, default=10, help="optimizer steps (default: %(default)s)")
    parser.add_argument(
        "--output", type=Path, help="a directory to save the model in (default: keep nothing)"
    )
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    with tempfile.TemporaryDirectory() as scratch:
        # This call is the only change to an ordinary script.
        trainer = fuse(make_trainer(options.steps, str(options.output or scratch)))
        trainer.train()
        if options.output:
            trainer.save_model()


if __name__ == "__main__":
    main()
