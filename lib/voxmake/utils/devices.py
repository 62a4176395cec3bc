"""Device selection, GPU capabilities, and CPU memory tuning."""

import ctypes
import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch

from voxmake.utils.errors import UserError
from voxmake.utils.locks import hold_first_free_lock

# Major compute capabilities. Triton needs Volta, and bfloat16 is only emulated before Ampere.
MIN_TRITON_CAPABILITY = 7
MIN_BFLOAT16_CAPABILITY = 8
# Parameters of glibc's mallopt, from malloc.h.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4


def count_granted_gpus() -> int:
    """Count the GPUs that the scheduler or the user has listed in CUDA_VISIBLE_DEVICES."""
    names = os.getenv("CUDA_VISIBLE_DEVICES", "").split(",")
    return sum(name.isdigit() or name.startswith(("GPU-", "MIG-")) for name in names)


def select_device(index: int = 0) -> torch.device:
    """Make GPU `index` current and return it, or return the CPU if CUDA is unavailable."""
    # Denormal gradients and probabilities slow a CPU several times over.
    torch.set_flush_denormal(True)
    if torch.cuda.is_available():
        torch.cuda.set_device(index)
        # cuDNN's attention compiles a kernel for each new shape, and speech batches have hundreds of shapes.
        torch.backends.cuda.enable_cudnn_sdp(False)
        return torch.device("cuda", index)
    if count_granted_gpus() and shutil.which("nvidia-smi"):
        raise UserError(
            f"This job was allocated a GPU that PyTorch {torch.__version__} cannot use. Run `voxmake doctor` "
            "on its node, or set CUDA_VISIBLE_DEVICES to an empty string to use the CPU."
        )
    return _select_cpu()


def _select_cpu() -> torch.device:
    retain_freed_memory()
    return torch.device("cpu")


def retain_freed_memory(includes_large_blocks: bool = False) -> None:
    """Stop glibc from returning each step's tensors to the system, which causes page faults in the next step.

    Blocks over 32 MB, glibc's maximum mmap threshold, are retained only with `includes_large_blocks`.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_TRIM_THRESHOLD, 512 << 20)
    mallopt(M_MMAP_THRESHOLD, 32 << 20)
    if includes_large_blocks:
        mallopt(M_MMAP_MAX, 0)


def limit_onednn_cache() -> None:
    """Shrink oneDNN's kernel cache for inference: its default 1,024 shapes take 0.5 GB and seldom recur."""
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")


def resolve_device(device: str | torch.device | None) -> torch.device:
    """Select `cpu`, `cuda` or `cuda:N`. None and `auto` select a GPU if one is available."""
    name = str(device or "auto")
    if name == "auto" and torch.cuda.is_available():
        return select_device()
    if name in ("auto", "cpu"):
        return _select_cpu()
    gpu_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    indexed_name = "cuda:0" if name == "cuda" else name
    if indexed_name not in gpu_names:
        raise UserError(f"This machine has no device {name}. It has: {', '.join(['cpu', *gpu_names])}.")
    return select_device(gpu_names.index(indexed_name))


@contextmanager
def acquire_device(lock_directory: Path) -> Iterator[torch.device]:
    """Wait for a GPU that no other job has locked in `lock_directory`. Without GPUs, yield the CPU."""
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not gpu_count:
        yield select_device()
        return
    lock_paths = [
        lock_directory / f".gpu-{torch.cuda.get_device_properties(index).uuid}.lock"
        for index in range(gpu_count)
    ]
    with hold_first_free_lock(lock_paths) as index:
        yield select_device(index)


def get_device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def get_half_dtype(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit dtype that a GPU supports natively, or None for the CPU."""
    if device.type != "cuda":
        return None
    return torch.bfloat16 if _get_major_capability(device) >= MIN_BFLOAT16_CAPABILITY else torch.float16


@cache
def supports_triton(device: torch.device) -> bool:
    """Whether Triton runs. Its launchers need a C compiler and Python's headers, which may be missing."""
    if device.type != "cuda" or _get_major_capability(device) < MIN_TRITON_CAPABILITY:
        return False
    if not find_spec("triton"):
        return False
    from triton.runtime import driver

    try:
        driver.active.get_current_target()
    except Exception:  # A missing or failing compiler can raise any type.
        return False
    return True


def _get_major_capability(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]
