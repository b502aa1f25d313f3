import re
import runpy
import sys

import pytest

from support.docs import ROOT


def run_example(monkeypatch, *arguments):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["train_embeddings.py", *arguments])
    runpy.run_path(str(ROOT / "examples" / "train_embeddings.py"), run_name="__main__")


def test_both_optimizers_learn_the_same_embeddings(monkeypatch, capsys):
    run_example(monkeypatch, "--steps", "40", "Exception")
    output = capsys.readouterr().out
    losses = re.findall(
        r"^(?:SparseAdam|fusestep): loss ([\d.]+) -> ([\d.]+), [\d.]+ s", output, re.MULTILINE
    )
    (first, theirs), (_, ours) = ([float(loss) for loss in pair] for pair in losses)
    # The formulas differ only in where eps is added, which matters far less than training does.
    assert abs(ours - theirs) < (first - ours) / 10
    assert len(re.findall(r"^  exception: (\w+, ){4}\w+$", output, re.MULTILINE)) == 2


def test_a_word_that_the_text_lacks_is_refused(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run_example(monkeypatch, "zeppelin")
    assert "'zeppelin' occurs fewer than 3 times" in capsys.readouterr().err
