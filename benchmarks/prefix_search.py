"""Times the CTC prefix search with a word n-gram, against pyctcdecode and torchaudio's decoder.

All three search the same log-probabilities with the same 3-gram, on one thread. Each has its weights tuned
on the validation set, and is then timed on the test set at several beam sizes.

It needs `pip install kenlm flashlight-text pygtrie` and `pip install --no-deps pyctcdecode`. Create each
split with `voxmake export results/an4/en/SPLIT DIRECTORY/SPLIT`, for train, valid and test.
"""

import argparse
import itertools
import logging
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jiwer
import pyctcdecode
import soundfile
import torch
import voxmake
from torchaudio.models.decoder import ctc_decoder
from voxmake.config.decoding import DecodeSettings
from voxmake.inference.search.beam_search import EncoderOutput
from voxmake.inference.search.frame_candidates import FrameCandidates
from voxmake.inference.search.fusion import ShallowFusion
from voxmake.models.ngram.arpa import write_arpa
from voxmake.models.ngram.estimate import estimate_ngrams
from voxmake.models.ngram.model import NgramModel
from voxmake.text.tokenizer import Tokenizer
from voxmake.utils.lines import read_keyed

BEAMS = (2, 4, 8, 20, 50)
TUNING_BEAM = 20
# The LM's weight on natural logarithms, and the bonus for a word.
WEIGHT_GRID = list(itertools.product((0.5, 1.0, 2.0, 3.0), (0.0, 1.0, 3.0)))
BATCH_SIZE = 44  # about the 120 s that `voxmake transcribe` puts in a batch

Search = Callable[[list[torch.Tensor]], list[str]]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("splits", type=Path)
    parser.add_argument(
        "--model", default="facebook/wav2vec2-base-960h", help="A model with character tokens."
    )
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    recognizer = voxmake.load(arguments.model, "cpu")
    model, tokenizer = recognizer.model, recognizer.bundle.tokenizer
    texts, log_probs_by_split = {}, {}
    for split in ("train", "valid", "test"):
        texts[split] = [entry.value for entry in read_keyed(arguments.splits / split / "text").values()]
    for split in ("valid", "test"):
        files = read_keyed(arguments.splits / split / "wav.scp").values()
        waveforms = [torch.tensor(soundfile.read(entry.value, dtype="float32")[0]) for entry in files]
        log_probs_by_split[split] = [
            model.ctc(model.encode(waveform[None], torch.tensor([len(waveform)]))[0])[0].log_softmax(-1)
            for waveform in waveforms
        ]
    compare_decoders(texts, log_probs_by_split, tokenizer)


def compare_decoders(
    texts: dict[str, list[str]], log_probs_by_split: dict[str, list[torch.Tensor]], tokenizer: Tokenizer
) -> None:
    torch.set_num_threads(1)
    temp_directory = tempfile.TemporaryDirectory()
    directory = Path(temp_directory.name)
    vocabulary, levels = estimate_ngrams(map(str.split, texts["train"]), 3)
    arpa = directory / "lm.arpa"
    write_arpa(vocabulary, levels, arpa)
    words = vocabulary[3:]
    (directory / "lexicon").write_text("".join(f"{word} {' '.join(word)} |\n" for word in words))
    labels = ["<pad>", "<unk>", *(piece.replace("▁", "|") for piece in tokenizer.get_vocabulary()), "<end>"]
    fusion = ShallowFusion.from_models(
        torch.device("cpu"), None, NgramModel.from_levels(vocabulary, levels), tokenizer
    )

    def create_voxmake_search(beam: int, weight: float, bonus: float) -> Search:
        settings = DecodeSettings(search="prefix", beam=beam, ngram_weight=weight, word_bonus=bonus)
        frame_search = fusion.select_frame_search(settings)

        def search(all_log_probs: list[torch.Tensor]) -> list[str]:
            order = sorted(range(len(all_log_probs)), key=lambda index: len(all_log_probs[index]))
            results = {}
            for start in range(0, len(order), BATCH_SIZE):
                indices = order[start : start + BATCH_SIZE]
                _, padded, lengths = EncoderOutput.from_log_probs([all_log_probs[index] for index in indices])
                batch_results = frame_search.run(FrameCandidates.from_log_probs(padded, lengths), settings)
                results.update(zip(indices, batch_results, strict=True))
            return [tokenizer.decode(results[index][0].tokens) for index in range(len(all_log_probs))]

        return search

    def create_pyctcdecode_search(beam: int, weight: float, bonus: float) -> Search:
        decoder = pyctcdecode.build_ctcdecoder(labels, str(arpa), words, alpha=weight, beta=bonus)
        return lambda all_log_probs: [decoder.decode(log_probs.numpy(), beam) for log_probs in all_log_probs]

    def create_torchaudio_search(beam: int, weight: float, bonus: float) -> Search:
        weights = {"lm_weight": weight * math.log(10), "word_score": bonus}
        decoder = ctc_decoder(
            str(directory / "lexicon"), labels, str(arpa), beam_size=beam, blank_token="<pad>", **weights
        )
        return lambda all_log_probs: [
            " ".join(decoder(log_probs[None])[0][0].words) for log_probs in all_log_probs
        ]

    search_factories = {
        "voxmake": create_voxmake_search,
        "pyctcdecode": create_pyctcdecode_search,
        "torchaudio": create_torchaudio_search,
    }
    for name, create_search in search_factories.items():
        best_weights = min(
            WEIGHT_GRID,
            key=lambda weights: jiwer.wer(
                texts["valid"], create_search(TUNING_BEAM, *weights)(log_probs_by_split["valid"])
            ),
        )
        for beam in BEAMS:
            search, times = create_search(beam, *best_weights), []
            for _ in range(3):
                started = time.process_time()
                hypotheses = search(log_probs_by_split["test"])
                times.append(time.process_time() - started)
            wer = 100 * jiwer.wer(texts["test"], hypotheses)
            print(
                f"{name}, weights {best_weights}, beam {beam}: WER {wer:.2f} in {min(times):.2f} s",
                flush=True,
            )
    temp_directory.cleanup()


if __name__ == "__main__":
    main()
