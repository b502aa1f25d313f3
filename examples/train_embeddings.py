"""Trains skip-gram word embeddings on the demo's text, with SparseAdam and with fusestep's lazy rows.

pip install tqdm
python examples/train_embeddings.py [--steps 1500] [--text FILE] [WORD ...]
"""

import argparse
import collections
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from demo.text import TextError, load_corpus  # type: ignore[import-not-found]
from torch.nn import functional
from tqdm import trange

import fusestep.torch

WIDTH, WINDOW, NEGATIVES, BATCH, LEARNING_RATE = 64, 3, 5, 512, 0.01
# Rarer words are dropped, and words above this share of the text are drawn less often than they occur.
MIN_COUNT, FREQUENT = 3, 1e-3

MakeOptimizer = Callable[[Iterator[torch.nn.Parameter]], torch.optim.Optimizer]
OPTIMIZERS: dict[str, MakeOptimizer] = {
    "SparseAdam": lambda params: torch.optim.SparseAdam(params, LEARNING_RATE),
    # SparseAdam has no weight decay, so this goes without it too.
    "fusestep": lambda params: fusestep.torch.AdamW(params, LEARNING_RATE, weight_decay=0, lazy_rows=True),
}


class Text:
    """A text as the numbers of its words, of which the most frequent comes first."""

    def __init__(self, content: str) -> None:
        words = re.findall(r"[^\W\d_]+", content.lower())
        counts = {word: n for word, n in collections.Counter(words).most_common() if n >= MIN_COUNT}
        self.number_of = {word: number for number, word in enumerate(counts)}
        self.tokens = torch.tensor([self.number_of[word] for word in words if word in counts])
        if len(counts) < 2:
            raise TextError(f"the text needs two words that occur at least {MIN_COUNT} times")
        shares = torch.tensor(list(counts.values())) / len(self.tokens)
        self._place_weights = (FREQUENT / shares).sqrt().clamp(max=1)[self.tokens].cumsum(0)
        self._noise_weights = shares.pow(0.75).cumsum(0)

    def batch(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Words, and for each a neighbour in the text followed by some random words."""
        places = draw(self._place_weights, BATCH, 1)
        offsets = torch.randint(1, WINDOW + 1, places.shape) * (2 * torch.randint(2, places.shape) - 1)
        neighbours = self.tokens[(places + offsets) % len(self.tokens)]
        return self.tokens[places], torch.cat([neighbours, draw(self._noise_weights, BATCH, NEGATIVES)], 1)


def draw(cumulative_weights: torch.Tensor, *shape: int) -> torch.Tensor:
    return torch.searchsorted(cumulative_weights, torch.rand(shape) * cumulative_weights[-1])


class SkipGram(torch.nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.words, self.contexts = (torch.nn.Embedding(vocabulary, WIDTH, sparse=True) for _ in range(2))
        for table in self.parameters():
            torch.nn.init.normal_(table, std=1 / WIDTH)

    def forward(self, words: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
        """The loss of telling the true neighbour, which comes first, from the random words."""
        scores = (self.words(words) * self.contexts(others)).sum(-1)
        return -(functional.logsigmoid(scores[:, 0]) + functional.logsigmoid(-scores[:, 1:]).sum(1)).mean()


class Run(NamedTuple):
    first_loss: float
    last_loss: float
    optimizer_seconds: float
    total_seconds: float
    vectors: torch.Tensor


def train(name: str, text: Text, steps: int) -> Run:
    torch.manual_seed(0)
    model = SkipGram(len(text.number_of))
    optimizer = OPTIMIZERS[name](model.parameters())
    losses, optimizer_seconds, start = [], 0.0, time.perf_counter()
    for _ in trange(steps, desc=name, leave=False, disable=None):
        optimizer.zero_grad()
        loss = model(*text.batch())
        loss.backward()
        before = time.perf_counter()
        optimizer.step()
        optimizer_seconds += time.perf_counter() - before
        losses.append(loss.item())
    total_seconds, last = time.perf_counter() - start, losses[-max(1, steps // 10) :]
    vectors = functional.normalize(model.words.weight.detach())
    return Run(losses[0], sum(last) / len(last), optimizer_seconds, total_seconds, vectors)


def nearest(text: Text, vectors: torch.Tensor, word: str) -> str:
    vocabulary = list(text.number_of)
    ranking = (vectors @ vectors[text.number_of[word]]).argsort(descending=True)
    return ", ".join(vocabulary[number] for number in ranking[1:6].tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description="Train word embeddings with SparseAdam and with fusestep.")
    parser.add_argument("words", nargs="*", metavar="WORD", help="words whose neighbours are shown")
    parser.add_argument("--steps", type=int, default=1500, help="steps of each run (default: %(default)s)")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's documentation topics)")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        corpus = load_corpus(options.text)
        text = Text(corpus.training.tobytes().decode(errors="ignore"))
    except TextError as error:
        parser.error(str(error))
    words = [word.lower() for word in options.words]
    if unknown := [word for word in words if word not in text.number_of]:
        parser.error(f"{unknown[0]!r} occurs fewer than {MIN_COUNT} times in the text")
    suggested = [word for word in ("exception", "integer", "loop", "class") if word in text.number_of]
    words = words or suggested or list(text.number_of)[-4:]

    print(f"{len(text.tokens):,} words of {corpus.name}, with a vocabulary of {len(text.number_of):,}")
    for name in OPTIMIZERS:
        run = train(name, text, options.steps)
        print(
            f"\n{name}: loss {run.first_loss:.3f} -> {run.last_loss:.3f}, {run.optimizer_seconds:.2f} s in "
            f"the optimizer, {run.total_seconds:.2f} s in all"
        )
        for word in words:
            print(f"  {word}: {nearest(text, run.vectors, word)}")


if __name__ == "__main__":
    main()
