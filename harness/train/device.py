"""The device and the precision."""

import ctypes
import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from harness.errors import UserError, get_first_line, is_out_of_memory
from harness.seeding import seed_generators

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
M_TRIM_THRESHOLD, M_MMAP_MAX, DEFAULT_MMAP_MAX = -1, -4, 65_536  # from glibc's malloc.h
INSTALL_HINT = "Install the build of torch for your card and driver from https://pytorch.org/get-started/locally"


def choose_device(requested: str) -> str:
    is_available = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    if requested == "auto":
        return next(name for name in is_available if is_available[name])
    if not is_available[requested]:
        raise UserError(
            f"device={requested}, but PyTorch finds none here. {describe_unused_gpu() if requested == 'cuda' else ''}"
        )
    return requested


def describe_unused_gpu() -> str:
    """A message for a GPU that the driver lists though PyTorch finds none; empty if there is no such GPU."""
    if not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True)
    if listed.returncode or not listed.stdout.strip():
        return ""
    name, _, driver = listed.stdout.splitlines()[0].partition(", ")
    cause = f"needs a driver for CUDA {torch.version.cuda}" if torch.version.cuda else "was built without CUDA"
    return f"The {name} (driver {driver}) is not used: torch {torch.__version__} {cause}. {INSTALL_HINT}."


def require_kernels(device: torch.device) -> None:
    """A build of torch sees any card, but has code for only some."""
    try:
        torch.ones(2, device=device).sum().item()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        card = "{} (sm_{}{})".format(torch.cuda.get_device_name(device), *torch.cuda.get_device_capability(device))
        raise UserError(
            f"torch {torch.__version__}, built for {' '.join(torch.cuda.get_arch_list())}, cannot run on the "
            f"{card}: {get_first_line(error)}. {INSTALL_HINT}, or set device=cpu"
        ) from None


def get_fastest_precision(kind: str) -> str:
    """Half precision only where the hardware computes in it; emulated, it is slower than fp32."""
    if kind == "cuda":
        major = torch.cuda.get_device_capability()[0]
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    return "bf16" if kind == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"


def set_malloc_option(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)


def keep_freed_memory() -> None:
    """glibc returns large blocks to the system at once, and every step then pays to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages; PyTorch reads it when it first allocates
    set_malloc_option(M_TRIM_THRESHOLD, 2**31 - 1)
    set_malloc_option(M_MMAP_MAX, 0)


@contextmanager
def release_freed_memory(device: str) -> Iterator[None]:
    """Suspends `keep_freed_memory`, under which the tiles of a DNN's plain form fragment the heap by gigabytes."""
    set_malloc_option(M_MMAP_MAX, DEFAULT_MMAP_MAX)
    try:
        yield
    finally:
        if device == "cpu":
            keep_freed_memory()


class Device:
    def __init__(self, kind: str, precision: str) -> None:
        self.kind = kind
        self.torch_device = torch.device(kind)
        if kind == "cpu":
            keep_freed_memory()
        if kind == "cuda":
            index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
            if index >= torch.cuda.device_count():
                raise UserError(
                    f"process {index + 1} has no GPU of its own: the device count is {torch.cuda.device_count()}"
                )
            self.torch_device = torch.device("cuda", index)
            torch.cuda.set_device(self.torch_device)
            require_kernels(self.torch_device)
        self.precision = get_fastest_precision(kind) if precision == "auto" else precision

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.torch_device) if self.kind == "cuda" else self.kind
        return f"{name}, {self.precision}"

    @property
    def is_asynchronous(self) -> bool:
        """Whether the host can run ahead of the device, and replay its work as a graph."""
        return self.kind == "cuda"

    def autocast(self) -> AbstractContextManager[object]:
        if self.precision == "fp32":
            return torch.autocast("cpu", enabled=False)
        return torch.autocast(self.kind, DTYPES[self.precision])

    def seed(self, *parts: int) -> None:
        """A seed for each step leaves no generator state to save."""
        number = hash(parts) % 2**63
        seed_generators(number)
        if self.kind != "cpu":
            torch.get_device_module(self.torch_device).manual_seed(number)

    def synchronize(self) -> None:
        if self.kind != "cpu":
            torch.accelerator.synchronize(self.torch_device)
