"""Starts more of this package's processes from inside the server."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def start_module(name: str, *arguments: int, env: Mapping[str, str] = {}, **options: Any) -> subprocess.Popen[bytes]:
    """It finds modules where this process does. `env` adds to the environment."""
    env = {**os.environ, **env, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
    return subprocess.Popen([sys.executable, "-P", "-m", name, *map(str, arguments)], env=env, **options)
