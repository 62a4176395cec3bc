"""ESPnet's own training loop on OWSM-CTC, with random weights and batches that are already in memory."""

import tempfile
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import yaml
from espnet2.schedulers.piecewise_linear_warmup_lr import PiecewiseLinearWarmupLR
from espnet2.tasks.s2t_ctc import S2TTask
from espnet2.train.distributed_utils import DistributedOption
from espnet2.train.reporter import Reporter
from espnet2.train.trainer import Trainer

SAMPLE_RATE = 16000
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IS_CUDA = DEVICE == "cuda"
# The `train` section of config/recipes/owsm-ctc.yaml, with the fastest of ESPnet's options.
TRAINING_OPTIONS = {
    "ngpu": int(IS_CUDA),
    "use_amp": IS_CUDA,
    "grad_clip": 5.0,
    "optim": "adamw",
    "optim_conf": {"lr": 2.0e-4, "betas": (0.9, 0.98), "eps": 1.0e-6, "weight_decay": 0.0, "fused": IS_CUDA},
    "specaug": "specaug",
    "specaug_conf": {
        "apply_time_warp": False,
        "freq_mask_width_range": [0, 27],
        "num_freq_mask": 2,
        "time_mask_width_ratio_range": [0.0, 0.05],
        "num_time_mask": 10,
    },
}
ENCODER_OPTIONS = {"dropout_rate": 0.1, "positional_dropout_rate": 0.1, "attention_dropout_rate": 0.1}
PROMPT_ENCODER_OPTIONS = ENCODER_OPTIONS | {"attention_dropout_rate": 0.0}

state = SimpleNamespace()


def prepare(config_path: str) -> int:
    """Builds the model of `config_path`, owsm.yaml with a `token_list`. Returns its parameter count."""
    args = S2TTask.get_parser().parse_args([])
    vars(args).update(yaml.safe_load(Path(config_path).read_text()) | TRAINING_OPTIONS)
    args.encoder_conf |= ENCODER_OPTIONS | {"use_sdpa": True}
    args.promptencoder_conf |= PROMPT_ENCODER_OPTIONS | {"use_sdpa": True}
    state.output_directory = tempfile.TemporaryDirectory()
    args.output_dir = state.output_directory.name
    # Every batch has the same shape, so cuDNN's autotuning pays off.
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)
    with torch.device(DEVICE):
        state.model = S2TTask.build_model(args).to(DEVICE)
    state.optimizers = S2TTask.build_optimizers(args, state.model)
    state.schedulers = [
        PiecewiseLinearWarmupLR(
            state.optimizers[0], warmup_steps_list=[0, 30000, 60000], warmup_lr_list=[0.0, 5.0e-5, 2.0e-4]
        )
    ]
    # ESPnet enables autocast only with a scaler, and selects bf16 where the GPU supports it.
    state.scaler = torch.amp.GradScaler() if args.use_amp else None
    state.options, state.reporter, state.epochs = Trainer.build_options(args), Reporter(), count(1)
    state.sample_count = round(args.preprocessor_conf["speech_length"] * SAMPLE_RATE)
    state.batches = {}
    return sum(parameter.numel() for parameter in state.model.parameters())


def make_batch(batch_size: int, label_count: int, prompt_count: int) -> dict[str, Any]:
    """Labels and transcripts have `label_count` tokens each. No token is <na>, which ESPnet would skip."""
    token_ids = torch.tensor([index for index, token in enumerate(state.model.token_list) if token[0] != "<"])
    batch = {"speech": 0.1 * torch.randn(batch_size, state.sample_count)}
    lengths = {"text": label_count, "text_ctc": label_count, "text_prev": prompt_count, "prefix": 2}
    for name, length in lengths.items():
        batch[name] = token_ids[torch.randint(len(token_ids), (batch_size, length))]
    batch |= {f"{name}_lengths": torch.full((batch_size,), values.shape[1]) for name, values in batch.items()}
    return {name: values.pin_memory() if IS_CUDA else values for name, values in batch.items()}


def train_steps(batch_size: int, step_count: int, label_count: int, prompt_count: int) -> dict[str, float]:
    """Returns the mean loss and the peak allocated GPU memory. The first call with a shape is a warm-up."""
    shape = batch_size, label_count, prompt_count
    if shape not in state.batches:
        state.batches[shape] = make_batch(*shape)
    utterance_ids = [f"u{index}" for index in range(batch_size)]
    if IS_CUDA:
        torch.cuda.reset_peak_memory_stats()
    state.reporter.set_epoch(next(state.epochs))
    with state.reporter.observe("train") as reporter:
        all_steps_skipped = Trainer.train_one_epoch(
            model=state.model,
            iterator=[(utterance_ids, dict(state.batches[shape])) for _ in range(step_count)],
            optimizers=state.optimizers,
            schedulers=state.schedulers,
            scaler=state.scaler,
            reporter=reporter,
            summary_writer=None,
            options=state.options,
            distributed_option=DistributedOption(),
        )
    if all_steps_skipped:
        raise RuntimeError(f"ESPnet skipped all {step_count} steps, because no gradient was finite.")
    if IS_CUDA:
        torch.cuda.synchronize()
    return {
        "loss": float(state.reporter.get_value("train", "loss")),
        "peak_memory_bytes": torch.cuda.max_memory_allocated() if IS_CUDA else 0,
    }
