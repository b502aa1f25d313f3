"""What the tests of the kit's checks share."""

import re
import textwrap

import numpy as np
import pytest


def report_of(check, *arguments, **options):
    with pytest.raises(AssertionError) as caught:
        check(*arguments, **options)
    return str(caught.value)


def run_program(report, **names):
    """Runs the report's program, and returns its variables."""
    with np.errstate(all="ignore"):
        exec(textwrap.dedent(report.partition("`:\n\n")[2]), names)
    return names


def assert_report(report, broken, mistake, name, right, wrong, **names):
    """It names this property and this mistake or none, and its program tells the two functions apart."""
    guess = re.findall("^Likely mistake: (.*)", report, re.MULTILINE)
    assert broken in report.splitlines()[0] and len(report) < 1500, report
    assert (guess and mistake in guess[0]) if mistake else not guess, report
    with pytest.raises(IndexError if "raise" in broken else AssertionError):
        run_program(report, **{name: wrong}, **names)
    return run_program(report, **{name: right}, **names)
