"""Finds the `tritonserver` to run: the one on PATH, else the one in the nvidia-pytriton wheel."""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import tidehorn
from tidehorn.errors import TidehornError


def command(scratch: Path) -> tuple[list[str], dict[str, str]]:
    """The start of its command line, and its environment. The wheel's backend folder is laid out in `scratch`."""
    environment = dict(os.environ)
    # The Python backend takes its packages from the first Python on PATH. It takes file names to be ASCII, so it
    # reaches them through a link, whatever their own path is.
    programs = Path(sys.executable).parent
    (scratch / "python").symlink_to(programs.parent)
    environment["PATH"] = os.pathsep.join(
        [str(scratch / "python" / programs.name), environment.get("PATH", os.defpath)]
    )
    environment.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")  # a large upload is mostly page faults
    if installed := shutil.which("tritonserver"):
        # Newer releases take only 64 MB over HTTP unless told, and earlier ones refuse the flag.
        usage = subprocess.run([installed, "--help"], capture_output=True)
        limited = b"--http-max-input-size" in usage.stdout + usage.stderr
        return [installed, *[f"--http-max-input-size={2**31 - 1}"] * limited], environment
    wheel = find_spec("pytriton")
    if not (wheel and wheel.origin):
        raise TidehornError("There is no tritonserver on PATH. For one, use Python 3.12 and: pip install '.[triton]'")
    root = Path(wheel.origin).parent / "tritonserver"
    backend = scratch / "backends" / "python"
    backend.mkdir(parents=True)
    shutil.copy(root / "backends/python/libtriton_python.so", backend)  # it looks for the stub beside its real path
    stub = root / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
    package = Path(tidehorn.__file__).parent  # an editable install lies outside the environment
    for file in stub, package, root / "backends/python/triton_python_backend_utils.py":
        (backend / file.name).symlink_to(file)
    libraries = [sysconfig.get_config_var("LIBDIR"), environment.get("LD_LIBRARY_PATH")]
    environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
    return [str(root / "bin/tritonserver"), f"--backend-directory={backend.parent}"], environment
