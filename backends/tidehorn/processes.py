"""Starts more of this package's processes from inside the server."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any


def start_module(name: str, *arguments: int, **options: Any) -> subprocess.Popen[bytes]:
    """It finds modules where this process does."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
    return subprocess.Popen([sys.executable, "-P", "-m", name, *map(str, arguments)], env=environment, **options)
