"""ESPnet's own statistics, training, averaging and search. It runs in the directory of one run."""

import logging
from bisect import bisect_left
from pathlib import Path
from typing import Any

import soundfile
import torch
import yaml
from espnet2.bin.asr_inference import Speech2Text
from espnet2.samplers.num_elements_batch_sampler import NumElementsBatchSampler
from espnet2.tasks.asr import ASRTask

SPLITS = ("train", "valid")
SAMPLE_RATE = 16000
MAX_BATCH_BINS = 100_000_000


def train(
    config: dict[str, Any], splits: dict[str, list[tuple[Any, str]]], batch_count: int
) -> list[dict[str, float]]:
    """Start or resume training, and return each epoch's metrics.

    `splits` has pairs of a waveform and its text. The training split is divided into `batch_count` batches.
    """
    logging.basicConfig(filename="train.log", level=logging.INFO, force=True)
    Path("config.yaml").write_text(yaml.safe_dump(config))
    words = sorted({word for _, text in splits["train"] for word in text.split()})
    Path("tokens.txt").write_text("\n".join(["<blank>", "<unk>", *words, "<sos/eos>", ""]))
    command = ["--config=config.yaml", "--token_list=tokens.txt"]
    for split in SPLITS:
        write_data_directory(Path(split), splits[split])
        for specification in ("wav.scp,speech,sound", "text,text,text"):
            command.append(f"--{split}_data_path_and_name_and_type={split}/{specification}")
    ASRTask.main(cmd=[*command, "--collect_stats=true", "--normalize=none", "--output_dir=stats"])

    def fits_in_batch_count(batch_bins: int) -> bool:
        return len(NumElementsBatchSampler(batch_bins, ["stats/train/speech_shape"])) <= batch_count

    batch_bins = bisect_left(range(MAX_BATCH_BINS), True, lo=1, key=fits_in_batch_count)
    command += [f"--{split}_shape_file=stats/{split}/speech_shape" for split in SPLITS]
    command += [f"--batch_bins={batch_bins}", "--normalize_conf=stats_file=stats/train/feats_stats.npz"]
    ASRTask.main(cmd=[*command, "--output_dir=exp"])
    return [
        {
            # ESPnet divides the training loss by accum_grad in place, which also changes the reported value.
            "train_loss": metrics["train"]["loss"] * config["accum_grad"],
            "valid_loss": metrics["valid"]["loss"],
            "valid_accuracy": 100 * metrics["valid"]["acc"],
        }
        for metrics in torch.load("exp/checkpoint.pth")["reporter"]["stats"].values()
    ]


def write_data_directory(directory: Path, utterances: list[tuple[Any, str]]) -> None:
    directory.mkdir(exist_ok=True)
    with (directory / "wav.scp").open("w") as audio_list, (directory / "text").open("w") as text_list:
        for index, (waveform, text) in enumerate(utterances):
            soundfile.write(directory / f"{index}.wav", waveform, SAMPLE_RATE, "FLOAT")
            print(f"u{index} {directory}/{index}.wav", file=audio_list)
            print(f"u{index} {text}", file=text_list)


@torch.no_grad()
def transcribe(waveforms: list[Any], beam: int, ctc_weight: float) -> dict[str, list[str]]:
    """Return the averaged model's hypotheses for each search."""
    search = Speech2Text(
        "exp/config.yaml", "exp/valid.acc.ave.pth", beam_size=beam, ctc_weight=ctc_weight, ctc_window_margin=0
    )

    def search_greedily(waveform: Any) -> str:
        encoded, _ = search.asr_model.encode(torch.tensor(waveform)[None], torch.tensor([len(waveform)]))
        token_ids = search.asr_model.ctc.argmax(encoded)[0].unique_consecutive()
        return " ".join(search.converter.ids2tokens(token_ids[token_ids != 0].tolist()))

    return {
        "joint": [search(waveform)[0][0] for waveform in waveforms],
        "greedy": list(map(search_greedily, waveforms)),
    }
