"""Checks this machine's programs and GPUs."""

import shutil
from collections.abc import Iterable, Iterator

import torch

from voxmake.cli.doctor import Finding
from voxmake.utils.devices import get_device_name, get_half_dtype, select_device, supports_triton
from voxmake.utils.programs import describe_missing_programs


def check_programs(programs: Iterable[str]) -> Iterator[Finding]:
    for program in programs:
        if error_message := describe_missing_programs([program]):
            yield Finding("FAULT", program, error_message)
        else:
            yield Finding("ok", program, str(shutil.which(program)))


def check_gpus(is_login_node: bool) -> Iterator[Finding]:
    if torch.cuda.is_available():
        for index in range(torch.cuda.device_count()):
            yield from _check_gpu(select_device(index))
    elif is_login_node:
        yield Finding(
            "note", "GPU", "None on this node. To check a compute node: srun --gpus=1 ./run voxmake doctor"
        )
    elif shutil.which("nvidia-smi"):
        yield Finding(
            "FAULT",
            "GPU",
            f"NVIDIA's driver is installed, but PyTorch {torch.__version__} sees no GPU. Check that "
            "nvidia-smi lists one and CUDA_VISIBLE_DEVICES does not hide it. If nvidia-smi shows a CUDA "
            f"version below {torch.version.cuda}, update the driver or install a PyTorch built for it.",
        )
    else:
        yield Finding("note", "GPU", "None, so training uses the CPU. That suits the small recipes only.")


def _check_gpu(device: torch.device) -> Iterator[Finding]:
    topic = f"GPU {device.index}"
    try:
        torch.ones(8, 8, device=device).matrix_power(2).sum().item()
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        yield Finding("FAULT", topic, f"{cause}. Install a PyTorch built for the {get_device_name(device)}.")
        return
    free_gb, total_gb = (size / 1e9 for size in torch.cuda.mem_get_info(device))
    precision = str(get_half_dtype(device)).removeprefix("torch.")
    yield Finding(
        "ok", topic, f"{get_device_name(device)}, {free_gb:.0f} of {total_gb:.0f} GB free, {precision}"
    )
    if not supports_triton(device):
        hint = "It needs a Volta or later GPU, a C compiler and Python's headers."
        yield Finding("note", topic, f"Triton does not work, so training is slower. {hint}")
