"""The code blocks of the manual, which these tests run word for word."""

import re

from user import ROOT


def blocks(page, language):
    """Each section's blocks, joined, by heading. Sections that have none are left out."""
    _, *parts = re.split(r"^##? (.*)\n\n", (ROOT / "docs" / page).read_text(), flags=re.MULTILINE)
    pattern = re.compile(rf"^```{language}\n(.*?)^```$", re.DOTALL | re.MULTILINE)
    sections = zip(parts[::2], parts[1::2], strict=True)
    return {heading: code for heading, text in sections if (code := "".join(pattern.findall(text)))}


C_COMMANDS = blocks("c-api.md", "sh")
INSTALL_COMMANDS = blocks("install.md", "sh")
(STEP_SOURCE,) = blocks("c-api.md", "c").values()
STEP_OUTPUT = "norm 5, weight 0.999\n"
