"""Runs every code block in the README and the guides that is not marked with what it needs."""

import os
import re
import shlex

import pytest

from grain_robot.sources.minestudio import modalities
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(\*Needs [^\n]*\*\n\n)?```(\w*)\n(.*?)```", re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_code_runs_and_its_links_lead_somewhere(page, data, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(modalities, "registered", {})
    os.symlink(data.root, "data")
    names = {"__name__": "__docs__"}
    for needs, language, code in BLOCK.findall(page.read_text()):
        assert language in ("python", "bash", "text", "diff")
        if language == "python":
            compiled = compile(code, page.name, "exec")
            if not needs:
                exec(compiled, names)
        elif language == "bash" and not needs:
            for program, *words in map(shlex.split, code.splitlines()):
                done = cli(*words)
                assert (program, done.code) == ("grain-robot", 0), done.err
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
