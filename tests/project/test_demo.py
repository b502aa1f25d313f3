"""The demo learns, compares like with like, and treats its user kindly."""

import codecs
import dataclasses
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fusestep as fs
from examples.demo import baseline, cli, model, race, text, training

ROOT = Path(__file__).parents[2]
PROSE = "Naïve cafés serve crème brûlée,\nand the quick brown fox jumps over the lazy dog.\n" * 8
SMALL = training.Settings(
    steps=120,
    seconds=math.inf,
    lr=0.02,
    micro_batches=3,
    micro_batch_size=32,
    architecture=model.Architecture(byte_width=4, ngram_rows=512, ngram_width=8, hidden_width=32),
)


@pytest.fixture(scope="module")
def corpus():
    return text.load_corpus()


def start_demo(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-m", "examples.demo", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def error_line(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        cli.main([str(argument) for argument in arguments])
    captured = capsys.readouterr()
    assert exit_info.value.code == 2
    assert captured.out == ""
    (line,) = captured.err.splitlines()
    return line


def test_backward_pass_matches_finite_differences(corpus):
    rng = np.random.default_rng(0)
    # Few n-gram rows, so that several lookups share one.
    architecture = model.Architecture(byte_width=2, ngram_rows=5, ngram_width=3, hidden_width=6)
    shapes = model.initial_weights(architecture, rng)
    weights = {name: rng.normal(0, 0.5, weight.shape) for name, weight in shapes.items()}
    batch = model.draw_batch(corpus.training, 7, rng)
    loss, gradients = model.loss_and_gradients(weights, batch)
    assert loss == model.loss(weights, batch)
    assert gradients.keys() == weights.keys()

    # A central difference errs by about h**2 from curvature and eps/h from rounding, each times the size of
    # the loss. This h makes the two equal.
    h = np.finfo(np.float64).eps ** (1 / 3)
    tolerance = 2 * h**2 * loss
    for name, weight in weights.items():
        expected = np.empty_like(weight)
        for index, value in np.ndenumerate(weight.copy()):
            weight[index] = value + h
            above = model.loss(weights, batch)
            weight[index] = value - h
            below = model.loss(weights, batch)
            weight[index] = value
            expected[index] = (above - below) / (2 * h)
        assert expected.any(), name
        np.testing.assert_allclose(gradients[name], expected, rtol=0, atol=tolerance, err_msg=name)


def test_training_beats_any_guess_that_ignores_context(corpus):
    shares = np.unique(corpus.held_out, return_counts=True)[1] / len(corpus.held_out)
    entropy = -np.sum(shares * np.log(shares))
    trainer = training.Trainer(corpus, SMALL)
    before = trainer.held_out_loss()
    steps = list(trainer.run())
    assert len(steps) == trainer.optimizer.steps == SMALL.steps
    assert steps[-1].loss < steps[0].loss
    assert trainer.held_out_loss() < entropy < before


def test_the_seed_decides_the_run(corpus):
    def losses(seed):
        trainer = training.Trainer(corpus, dataclasses.replace(SMALL, steps=3, seed=seed))
        return [step.loss for step in trainer.run()]

    assert losses(1) == losses(1) != losses(2)


def test_the_deadline_ends_training(corpus):
    trainer = training.Trainer(corpus, dataclasses.replace(SMALL, seconds=1e-9))
    assert [step.progress for step in trainer.run()] == [1]


def test_learning_rate_cools_down_by_steps_or_by_the_clock():
    settings = training.Settings(steps=100, seconds=10, lr=1)
    in_time = [training.learning_rate(settings, step, 0) for step in range(101)]
    assert 0 < in_time[0] < in_time[20] == 1 > in_time[75] > in_time[100] == 0
    assert training.learning_rate(settings, 20, 4) == 1
    assert training.learning_rate(settings, 20, 7.5) == in_time[75]
    assert training.learning_rate(settings, 20, 11) == 0


def test_a_run_that_only_the_deadline_will_end_still_warms_up():
    settings = training.Settings(steps=10**9, lr=1)
    assert training.learning_rate(settings, training.MAX_WARM_UP_STEPS, 0) == 1


@pytest.mark.parametrize("max_norm", [1e-3, 1e3], ids=["clipped", "unclipped"])
def test_baseline_and_fusestep_agree(corpus, monkeypatch, max_norm):
    monkeypatch.setattr(training, "MAX_GRADIENT_NORM", max_norm)
    threads = fs.get_num_threads()
    result = race.race(training.Trainer(corpus, SMALL))
    assert result.steps == race.ROUNDS
    assert result.largest_difference <= result.bound
    assert result.agree
    assert fs.get_num_threads() == threads


@pytest.mark.parametrize(
    "fault", [{"clip_global_norm": math.inf}, {"eps": 1e-7}, {"betas": (0.9, 0.999)}], ids=str
)
def test_race_notices_a_baseline_that_does_other_work(corpus, monkeypatch, fault):
    def faulty(weights, **options):
        return baseline.NumpyAdamW(weights, **options | fault)

    monkeypatch.setattr(training, "MAX_GRADIENT_NORM", 1e-3)
    monkeypatch.setattr(race, "NumpyAdamW", faulty)
    assert not race.race(training.Trainer(corpus, SMALL)).agree


@pytest.mark.parametrize(
    "content",
    [
        PROSE.encode(),
        PROSE.encode("utf-8-sig"),
        PROSE.replace("\n", "\r\n").encode(),
        PROSE.replace("\n", "\r").encode(),
    ],
    ids=["utf-8", "bom", "crlf", "cr"],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "text").write_bytes(content)
    corpus = text.load_corpus(tmp_path / "text")
    assert corpus.training.tobytes() + corpus.held_out.tobytes() == PROSE.encode()


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_text_in_another_encoding_is_refused_as_such(capsys, tmp_path, encoding):
    (tmp_path / "notes.txt").write_text(PROSE, encoding)
    assert "notes.txt' is not UTF-8" in error_line(capsys, "--text", tmp_path / "notes.txt")


def test_only_the_start_of_a_large_file_is_read(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(2 * text.MAX_CHARACTERS)
    corpus = text.load_corpus(tmp_path / "large")
    assert len(corpus.training) + len(corpus.held_out) == text.MAX_CHARACTERS
    assert corpus.name.startswith("the start of")


def test_samples_cannot_command_the_terminal():
    assert text.printable("é\n\x1b[2J\x9b\u202e".encode() + b"\xff") == "é\n\\x1b[2J\\x9b\\u202e\\xff"


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "is empty"), (codecs.BOM_UTF8, "is empty"), (b"x" * (text.MIN_BYTES - 1), "is too short")],
    ids=["empty", "only-a-bom", "short"],
)
def test_too_little_text_is_a_one_line_error(capsys, tmp_path, content, cause):
    (tmp_path / "notes.txt").write_bytes(content)
    assert f"notes.txt' {cause}" in error_line(capsys, "--text", tmp_path / "notes.txt")


def test_an_unreadable_path_is_a_one_line_error(capsys, tmp_path):
    assert "No such file" in error_line(capsys, "--text", tmp_path / "two\nlines")
    assert "Is a directory" in error_line(capsys, "--text", tmp_path)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--steps", "0"),
        ("--steps", "1.5"),
        ("--seconds", "-1"),
        ("--seconds", "nan"),
        ("--lr", "inf"),
        ("--lr", "fast"),
        ("--micro-batches", "1000"),
        ("--seed", "-1"),
    ],
)
def test_a_bad_flag_value_is_a_one_line_error(capsys, flag, value):
    line = error_line(capsys, flag, value)
    assert f"{flag}: expected" in line
    assert repr(value) in line


def test_the_shortest_file_runs_to_the_end_in_an_ascii_log(tmp_path):
    (tmp_path / "é.txt").write_text("".join(map(chr, range(128, 128 + text.MIN_BYTES // 2))), "utf-8")
    arguments = ("--text", tmp_path / "é.txt", "--steps", 2, "--micro-batches", 1)
    with start_demo(*arguments, PYTHONIOENCODING="ascii") as demo:
        output, errors = demo.communicate()
    assert (demo.returncode, errors) == (0, b"")
    assert b"the weights agree" in output
    assert output.decode("ascii").replace("\n", "").isprintable()


def test_ctrl_c_ends_without_a_traceback():
    with start_demo() as demo:
        assert demo.stdout.readline().startswith(b"Text:")
        demo.send_signal(signal.SIGINT)
        _, errors = demo.communicate()
    assert (demo.returncode, errors) == (128 + signal.SIGINT, b"Interrupted.\n")
