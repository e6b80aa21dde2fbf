"""The manual's examples: the tutorial is run, and every other one is held against the product."""

import json
import re
import shlex
from pathlib import Path

import jsonschema
import pytest
from click.testing import CliRunner
from ruamel.yaml import YAML

from cubemap.cli import main
from cubemap.job.schema import Job

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text("utf-8"))


def commands(block):
    lines = block.replace("\\\n", " ").splitlines()
    words = (shlex.split(line, comments=True) for line in lines if line.startswith("cubemap "))
    return [each[1:] for each in words]


@pytest.mark.usefixtures("cluster")
def test_the_tutorial_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = {}
    for language, block in blocks(ROOT / "docs" / "tutorial.md"):
        if language == "yaml":
            Path("job.yaml").write_text(block)
        elif language == "python":
            exec(block, {})
        for arguments in commands(block):
            result = CliRunner().invoke(main, arguments, catch_exceptions=False)
            assert result.exit_code == 0, result.output
            printed[arguments[0]] = result.stdout
    assert "sugarcane" in printed["assess"]
    assert Path("profiles.png").exists()
    assert Path("out/other/map.tif").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_real_commands_keys_and_pages(page):
    schema = Job.model_json_schema() | {"required": []}
    for language, block in blocks(page):
        for name, *arguments in commands(block):
            command = main.get_command(None, name)
            known = {flag for option in command.params for flag in option.opts}
            assert set(re.findall(r"(?<![\w-])--[a-z-]+", " ".join(arguments))) <= known
        content = YAML(typ="safe").load(block) if language == "yaml" else {}
        if content.keys() & Job.model_fields.keys():
            jsonschema.validate(json.loads(json.dumps(content, default=str)), schema)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", linked.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
