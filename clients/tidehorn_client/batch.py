"""Transcribes files and folders, several at a time."""

import asyncio
import sys
from itertools import chain, count
from pathlib import Path
from typing import Unpack

from rich.console import Console
from rich.progress import Progress

from tidehorn_client.client import AsyncClient, SpeechOptions
from tidehorn_client.errors import ServerError
from tidehorn_client.formats import FORMATS, as_json, printable

SUFFIXES = (
    "3gp aac ac3 aif aiff amr au avi caf flac flv m4a m4b m4v mka mkv mov mp2 mp3 mp4 mpeg mpg oga ogg opus sph ts"
)
SUFFIXES += " w64 wav webm wma wmv"


def find(paths: list[Path]) -> dict[Path, Path]:
    """Each file, with its name within the folder that it was found in. Hidden files in folders are left out."""
    found: dict[Path, Path] = {}
    for path in paths:
        inside = (file.relative_to(path) for file in sorted(path.rglob("*")) if file.is_file())
        media = [name for name in inside if name.suffix[1:].lower() in SUFFIXES.split() and name.name[0] != "."]
        found |= {path / name: name for name in media} or {path: Path(path.name)}  # reading an empty folder says so
    return found


def targets(names: dict[Path, Path], folder: Path, kind: str) -> dict[Path, Path]:
    """NAME.kind, or where that is taken NAME.wav.kind, then NAME.wav.2.kind. Case does not tell names apart."""
    taken: set[str] = set()
    chosen = {}
    for path, name in names.items():
        stems = chain([name.parent / name.stem, name], (f"{name}.{number}" for number in count(2)))
        stem = next(str(stem) for stem in stems if str(stem).casefold() not in taken)
        taken.add(stem.casefold())
        chosen[path] = folder / f"{stem}.{kind}"
    return chosen


async def transcribe_files(
    names: dict[Path, Path], url: str, model: str | None, kind: str, folder: Path | None, jobs: int,
    **options: Unpack[SpeechOptions],
) -> bool:  # fmt: skip
    """Writes to `folder`, or else prints in the files' order. Returns whether every file was done."""
    outputs, turns, done = folder and targets(names, folder, kind), asyncio.Semaphore(jobs), True
    console = Console(stderr=True)
    progress = Progress(
        console=console, transient=True, disable=not console.is_terminal, redirect_stdout=sys.stdout.isatty()
    )
    bar = progress.add_task("Transcribing", total=len(names))

    async def transcribe(path: Path) -> str:
        nonlocal done
        shown = printable(str(path).encode(errors="replace").decode())
        try:
            async with turns:
                transcript = await client.transcribe(path, model, **options)
            if outputs:
                outputs[path].parent.mkdir(parents=True, exist_ok=True)
                outputs[path].write_text(FORMATS[kind](transcript), encoding="utf-8")
            elif len(names) == 1:
                return FORMATS[kind](transcript)
            else:
                return as_json(transcript, file=shown) if kind == "json" else f"{shown}: {FORMATS[kind](transcript)}"
        except (OSError, ServerError) as error:
            cause = error.strerror if isinstance(error, OSError) and error.filename == str(path) else error
            print(f"{shown}: {'it has no audio files' if path.is_dir() else cause}", file=sys.stderr)
            done = False
        finally:
            progress.advance(bar)
        return ""

    async with AsyncClient(url) as client:
        with progress:
            for task in [asyncio.create_task(transcribe(path)) for path in names]:
                print(await task, end="", flush=True)
    return done
