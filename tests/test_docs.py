"""The examples in the README and the docs, as they are written."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer

from benchmarks.speech import mp3_file
from tests.support import CLIP, ROOT, SMOLLM, built, checkpoint
from tests.test_gateway import gateway_for
from tidehorn.speech import audio
from tidehorn_build import cli
from tidehorn_build.recipe import Recipe, given_flags
from tidehorn_build.server import serving

PAGES = {path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(language):
    return [block for page in PAGES.values() for block in re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)]


COMMANDS = sorted({line for block in blocks("sh") for line in block.splitlines()})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs an example beside the files that it names, with this test's ports in place of the usual ones."""
    root = tmp_path_factory.mktemp("docs")
    for name, source in ("whisper", "openai/whisper-tiny"), ("smollm", SMOLLM):
        built(checkpoint(source), root / "built", name, device="cpu", executor="torch", max_sequence_length=128)
    (root / "recordings").mkdir()
    (root / "build_tools").symlink_to(ROOT / "build_tools")
    (root / "talk.mp3").write_bytes(mp3_file(audio.from_file(CLIP.read_bytes())))
    for name in "call.m4a", "recordings/one.flac":
        shutil.copy(CLIP, root / name)
    with serving(root / "built") as server, gateway_for(server.grpc) as gateway:
        ports = {"8000": server.http, "8001": server.grpc, "8080": gateway.removeprefix("http://")}
        environment = {"TIDEHORN_URL": server.grpc, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

        def run(program, example):
            command = [program, "-c", re.sub(r"127.0.0.1:(\d+)", lambda port: ports[port[1]], example)]
            result = subprocess.run(
                command, cwd=root, env=os.environ | environment, capture_output=True, encoding="utf-8"
            )
            assert result.returncode == 0, result.stderr
            return (root / "subtitles/one.srt").read_text(encoding="utf-8") if "subtitles" in example else result.stdout

        yield run


@pytest.mark.parametrize(
    "program, example",
    [
        *(pytest.param(sys.executable, block, id=f"python-{n}") for n, block in enumerate(blocks("python"))),
        *(("sh", line) for line in COMMANDS if line.startswith(("tidehorn transcribe", "tidehorn generate", "curl"))),
    ],
)
def test_calls(run, program, example):
    printed = run(program, example)
    assert '"finish_reason":"length"' in printed if example.startswith("curl") else "tide" in printed.lower()


@pytest.mark.parametrize("line", [line for line in COMMANDS if re.match(r"(\w+=\w+ )?tidehorn ", line)])
def test_every_command_has_its_flags(line):
    name, *arguments = shlex.split(line.partition("tidehorn ")[2], comments=True)
    given = typer.main.get_command(cli.app).commands[name].make_context(name, list(arguments)).params
    assert name != "build" or Recipe.from_flags(given_flags(given)).model == arguments[0]


@pytest.mark.parametrize("listing", blocks("toml"))
def test_listings(listing):
    assert [Recipe.of(entry, name) for name, entry in tomllib.loads(listing).items()]


def test_links_lead_somewhere():
    for path, page in PAGES.items():
        for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page):
            target = (path.parent / file).resolve() if file else path
            headings = [
                re.sub(r"[^\w -]", "", each).replace(" ", "-")
                for each in re.findall(r"(?m)^#+ (.*)", PAGES.get(target, "").lower())
            ]
            assert target.exists() and (not anchor or anchor in headings), (path.name, file, anchor)
