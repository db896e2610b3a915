"""Where a model runs, and how its work is launched there."""

import asyncio
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from tidehorn.driver import require_gpu
from tidehorn.errors import TidehornError


def require_cuda() -> None:
    require_gpu()
    if not torch.cuda.is_available():
        raise TidehornError(
            f"There is a GPU, but PyTorch {torch.__version__} cannot use it. Install a CUDA build that suits the "
            "driver (pip install --force-reinstall torch), or build the model with --device cpu."
        )


class Device:
    """All work goes into one stream, so memory that is given away is not overwritten before its last reader has run.

    `tuned` pads to buckets and runs the GPU forms of operators. Tests set it on the CPU, with interpreted kernels.
    """

    def __init__(self, name: str, tuned: bool = False) -> None:
        self.torch = torch.device(name)
        self.cuda = self.torch.type == "cuda"
        self.tuned = tuned or self.cuda
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        if self.cuda:
            require_cuda()
            self.torch = torch.device("cuda", self.torch.index or 0)
            self.enter()
            self._pool = torch.cuda.graph_pool_handle()
            self._capturing = torch.cuda.Stream()

    def require_fp8(self) -> None:
        if self.cuda and torch.cuda.get_device_capability() < (8, 9):
            raise TidehornError(f"{torch.cuda.get_device_name()} has no FP8. Build the model with int8 in its place.")

    def enter(self) -> None:
        """Makes this the current device of the calling thread."""
        if self.cuda:
            torch.cuda.set_device(self.torch)

    def fault(self) -> str:
        """After an error such as a bad address, every call to the GPU fails, for as long as the process lives."""
        try:
            if self.cuda:
                torch.cuda.current_stream().query()
        except RuntimeError as error:
            return str(error)
        return ""

    def free_bytes(self) -> int:
        if not self.cuda:
            return psutil.virtual_memory().available
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.torch)

    def stage(self, array: NDArray[np.generic]) -> Tensor:
        """The array in memory that the device can read without the host waiting."""
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if self.cuda else tensor

    def staging(self, like: Tensor) -> Tensor:
        """Such memory, to be filled."""
        return torch.empty(like.shape, dtype=like.dtype, pin_memory=self.cuda)

    def upload(self, array: NDArray[np.generic]) -> Tensor:
        return self.stage(array).to(self.torch, non_blocking=True)

    def download(self, tensor: Tensor) -> "Download":
        """Starts a copy of the tensor as it will be after the work launched so far."""
        copy = tensor.to("cpu", non_blocking=True, copy=True)
        return Download(copy, torch.cuda.current_stream().record_event() if self.cuda else None)

    def capture(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """Graphs share memory, so `work` must write to standing buffers."""
        graph = torch.cuda.CUDAGraph()
        self._capturing.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._capturing):
            work()  # compiles kernels and creates library handles, which a capture cannot do
            self._capturing.synchronize()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph

    def prepare(self, work: Callable[..., object], *sizes: Hashable) -> None:
        """Makes `work(*sizes)` ready for `launch`."""
        if self.cuda:
            self._graphs[work, *sizes] = self.capture(partial(work, *sizes))

    def launch(self, work: Callable[..., object], *sizes: Hashable) -> None:
        if self.cuda:
            self._graphs[work, *sizes].replay()
        else:
            work(*sizes)


class Download(NamedTuple):
    copy: Tensor
    done: torch.Event | torch.cuda.Event | None

    def wait(self) -> Tensor:
        if self.done:
            self.done.synchronize()
        return self.copy

    async def arrive(self) -> Tensor:
        return await asyncio.to_thread(self.wait) if self.done and not self.done.query() else self.copy
