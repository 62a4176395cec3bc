"""ESPnet's own loader and training loop, an epoch at a time. It runs in a model's directory."""

import argparse
import tempfile
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import soundfile
import torch
import yaml
from espnet2.schedulers.warmup_lr import WarmupLR
from espnet2.tasks.asr import ASRTask
from espnet2.train.distributed_utils import DistributedOption
from espnet2.train.reporter import Reporter
from espnet2.train.trainer import Trainer

run = SimpleNamespace()


def enable_fast_gpu_options(args: argparse.Namespace) -> None:
    """Turns on fused attention and the fused optimizer, which ESPnet's recipes leave off.

    cuDNN keeps PyTorch's defaults: not deterministic, unlike in ESPnet's main, and no autotuning, since
    batch shapes vary. ESPnet refuses `use_tf32` with `use_amp`, which selects bf16 where the GPU supports it.
    """
    args.encoder_conf |= {"use_sdpa": True}
    args.decoder_conf |= {"use_sdpa": True}
    args.optim_conf |= {"fused": True}


def prepare(config: str, weights: str | None, rows: list[tuple[Any, ...]], options: dict[str, Any]) -> float:
    """Rows hold a file, its samples, its text and its count of tokens. Returns the first one's loss."""
    args = ASRTask.get_parser().parse_args([])
    vars(args).update(yaml.safe_load(Path(config).read_text()) | options)
    if args.ngpu:
        enable_fast_gpu_options(args)
    run.directory = tempfile.TemporaryDirectory()
    lists = [Path(run.directory.name, name) for name in ("wav.scp", "speech_shape", "text", "text_shape")]
    rows = [(*row[:3], f"{row[3]},{len(args.token_list)}") for row in rows]
    for path, cells in zip(lists, zip(*rows, strict=True), strict=True):
        path.write_text("".join(f"u{index} {cell}\n" for index, cell in enumerate(cells)))
    vars(args).update(
        output_dir=run.directory.name,
        train_data_path_and_name_and_type=[
            (str(lists[0]), "speech", "sound"),
            (str(lists[2]), "text", "text"),
        ],
        train_shape_file=[str(lists[1]), str(lists[3])],
    )
    device = "cuda" if args.ngpu else "cpu"
    run.model = ASRTask.build_model(args).to(device)
    if weights:
        run.model.load_state_dict(torch.load(weights))
    run.optimizers = ASRTask.build_optimizers(args, run.model)
    run.schedulers = [WarmupLR(run.optimizers[0], **args.scheduler_conf)]
    run.scaler = torch.amp.GradScaler() if args.use_amp else None
    run.batches = ASRTask.build_iter_factory(args, DistributedOption(), "train")
    run.options, run.reporter, run.epochs = Trainer.build_options(args), Reporter(), count(1)

    first = ASRTask.build_preprocess_fn(args, False)(
        "", {"speech": soundfile.read(rows[0][0])[0], "text": rows[0][2]}
    )
    speech, text = torch.tensor(first["speech"]).float().to(device), torch.tensor(first["text"]).to(device)
    sizes = [torch.tensor([len(tensor)], device=device) for tensor in (speech, text)]
    with torch.no_grad():
        return run.model.eval()(speech[None], sizes[0], text[None], sizes[1])[0].item()


def epoch() -> None:
    run.reporter.set_epoch(number := next(run.epochs))
    with run.reporter.observe("train") as reporter:
        Trainer.train_one_epoch(
            run.model,
            run.batches.build_iter(number),
            run.optimizers,
            run.schedulers,
            run.scaler,
            reporter,
            None,
            run.options,
            DistributedOption(),
        )
    if run.options.ngpu:
        torch.cuda.synchronize()
