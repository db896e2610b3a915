"""The other processes of a model that is spread over several devices.

Rank 0 schedules, embeds and chooses tokens. It sends each step's order to the others, which only run their layers.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from pathlib import Path
from threading import Thread

import torch
from torch import distributed

from tidehorn.decoding.forward import Forward, Order
from tidehorn.device import Device
from tidehorn.errors import TidehornError
from tidehorn.manifest import Manifest, rank_folder
from tidehorn.mixers.collectives import STAGE
from tidehorn.network import Network
from tidehorn.processes import start_module


def _join(manifest: Manifest, rank: int, meeting: str) -> None:
    for library in "GLOO", "NCCL":
        os.environ[f"{library}_SOCKET_IFNAME"] = "lo"  # the ranks share a machine, and nothing else may reach them
    backend = "nccl" if manifest.device == "cuda" else "gloo"
    store = distributed.FileStore(f"{meeting}/store", manifest.ranks)
    distributed.init_process_group(backend, store=store, rank=rank, world_size=manifest.ranks)
    STAGE[:] = [distributed.new_subgroups(manifest.tp)[0]]


def _stop(processes: list[subprocess.Popen[bytes]], meeting: str) -> None:
    for process in processes:
        process.kill()
        process.wait()
    shutil.rmtree(meeting, ignore_errors=True)


class Followers:
    """With one rank there are none."""

    def __init__(self, network: Network) -> None:
        self.lines: list[Connection] = []
        self.fault, manifest = "", network.manifest
        if (count := manifest.ranks) == 1:
            return
        if network.device.cuda and torch.cuda.device_count() < count:
            raise TidehornError(
                f"{manifest.name} was built for {count} GPUs, and {torch.cuda.device_count()} are visible."
            )
        processes, meeting = list[subprocess.Popen[bytes]](), tempfile.mkdtemp(prefix="tidehorn-ranks-")
        self.stop = weakref.finalize(self, _stop, processes, meeting)
        for rank in range(1, count):
            ours, theirs = socket.socketpair()
            with theirs:
                processes.append(start_module(__name__, theirs.fileno(), pass_fds=[theirs.fileno()]))
            self.lines.append(Connection(ours.detach()))
            self.lines[-1].send((os.fsencode(rank_folder(network.folder, rank)), rank, network.capacity, meeting))
        for rank, line in enumerate(self.lines, 1):
            try:
                line.recv()
            except (EOFError, OSError):
                self.stop()
                raise TidehornError(
                    f"Rank {rank} of {manifest.name} did not load. Its messages, above, say why."
                ) from None
        _join(manifest, 0, meeting)
        Thread(target=self._watch, args=[network.device], daemon=True).start()

    def _watch(self, device: Device) -> None:
        """A follower says nothing more, so its line wakes only when it has gone."""
        gone = wait(self.lines)[0]
        self._give_up(f"rank {[line is gone for line in self.lines].index(True) + 1} has died")
        if device.cuda:  # or its partners' kernels would wait for it for ever
            distributed.distributed_c10d._abort_process_group()

    def _give_up(self, cause: str) -> None:
        self.fault = self.fault or f"{cause}, so the model must be loaded again"
        self.stop()

    def check(self) -> None:
        if self.fault:
            raise TidehornError(self.fault)

    @contextmanager
    def obeying(self, order: Order) -> Iterator[None]:
        """A step that fails part of the way leaves the ranks out of step for good."""
        self.check()
        try:
            for line in self.lines:
                line.send(order)
            yield
        except Exception:
            if self.lines:
                self._give_up("a rank has failed or died")
                self.check()
            raise


def _follow(line: Connection) -> None:
    path, rank, capacity, meeting = line.recv()
    manifest = Manifest.read(folder := Path(os.fsdecode(path)))
    network = Network(folder, Device(f"cuda:{rank}" if manifest.device == "cuda" else "cpu"), capacity)
    line.send("loaded")
    _join(manifest, rank, meeting)
    forward = Forward(network)
    try:
        while True:
            forward.obey(line.recv())
    except EOFError:  # rank 0 has gone, and a tidy exit would wait for it
        shutil.rmtree(meeting, ignore_errors=True)
        os._exit(0)


if __name__ == "__main__":
    _follow(Connection(int(sys.argv[1])))
