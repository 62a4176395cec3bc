"""A tiny multitask model, and OWSM's data directories built with none of voxmake's code."""

import io
from dataclasses import replace

import numpy as np
import soundfile
import torch
from voxmake.data.utterances import MultitaskAnnotations
from voxmake.text.tokenizer import WORD_MARK, Tokenizer

from support.bundles import make_bundle_without_vad
from support.corpus import make_tone
from support.models import TINY_MODEL, make_tiny_model, make_tone_dataset

SYMBOLS = ["<na>", "<nolang>", "<eng>", "<deu>", "<asr>", "<st_deu>"]
MULTITASK_MODEL = {
    "frontend": {"n_mels": 40},
    "encoder": {
        **TINY_MODEL["encoder"],
        "blocks": 3,
        "positions": "absolute",
        "subsampling": 8,
        "subsampling_channels": [4, 8],
        "intermediate_ctc": [1, 2],
        "self_conditioning": True,
    },
    "decoder": None,
    "multitask": {
        "window_s": 4,
        "prompt": {"blocks": 1, "width": 8, "heads": 2, "ffn_units": 16},
        "prompted_blocks": [2],
        "transcript_blocks": [1],
    },
}
TINY_OWSM_RECIPE = {
    "extends": "demo-owsm",
    "corpus": {
        "name": "mine",
        "reader": "listed",
        "synthesis": None,
        "splits": {"train": "train", "valid": "train", "test": "train", "test_known": None},
    },
    "tasks": {"window_s": 4},
    "tokens": {"type": "char"},
    "model": MULTITASK_MODEL,
    "train": {"epochs": 2, "epoch_steps": 2, "batch_s": 8},
}


def make_multitask_bundle(words=("a", "b", "c", "d"), window_s=4, **encoder_overrides):
    """The words are the tokens from 2 on, and the special tokens follow them."""
    tokenizer = Tokenizer.from_vocabulary([WORD_MARK + word for word in words], "word").with_symbols(SYMBOLS)
    settings = MULTITASK_MODEL | {"multitask": MULTITASK_MODEL["multitask"] | {"window_s": window_s}}
    settings["encoder"] = MULTITASK_MODEL["encoder"] | encoder_overrides
    model = make_tiny_model(len(tokenizer), **settings)
    with torch.no_grad():
        model.ctc.weight *= 6
    return make_bundle_without_vad(model, tokenizer)


def make_multitask_tone_dataset(count, seed=0):
    """For `make_multitask_bundle`. Odd utterances have the translation task, which swaps the tones' names."""
    no_text, no_language, english, _, asr, translate = range(6, 12)
    utterances, labels, transcripts = make_tone_dataset(count, seed), [], []
    for index, tone_labels in enumerate(utterances.labels):
        prefix = [english, translate if index % 2 else asr]
        labels.append(prefix + [7 - label if index % 2 else label for label in tone_labels])
        transcripts.append(prefix + tone_labels)
    prompts = [[], *(previous[2:] for previous in labels)]
    multitask = MultitaskAnnotations(transcripts, prompts, np.arange(count) % 2, 1.0, no_text, no_language)
    return replace(utterances, labels=labels, label_counts=utterances.label_counts + 2, multitask=multitask)


def encode_flac(samples):
    file = io.BytesIO()
    soundfile.write(file, samples, 16000, format="FLAC")
    return file.getvalue()


def write_ark(path, payloads):
    """Returns each payload's location, in the form that wav.scp uses."""
    content, locations = b"", {}
    for key, payload in payloads.items():
        content += f"{key} ".encode()
        locations[key] = f"{path}:{len(content)}"
        content += payload
    path.write_bytes(content)
    return locations


def wrap_extended_audio(audio):
    """Add the header of kaldiio's extended ark format to the bytes of an audio file."""
    size = len(audio).to_bytes((len(audio).bit_length() + 7) // 8, "little")
    return b"AUDIO" + bytes([len(size)]) + size + audio


def write_kaldi_files(directory, files):
    directory.mkdir(parents=True, exist_ok=True)
    for name, lines in files.items():
        (directory / name).write_text("".join(f"{key} {value}\n" for key, value in lines.items()))
    return directory


def write_owsm_directory(directory, rows, base_frequency=300):
    """From `rows`, {id: (text, text.ctc, text.prev)}. Each id gets a different tone, as FLAC in an ark."""
    directory.mkdir(parents=True)
    audio = {
        name: wrap_extended_audio(encode_flac(make_tone(1 + index / 10, base_frequency + 50 * index)))
        for index, name in enumerate(rows)
    }
    texts = {
        file: {name: row[index] for name, row in rows.items()}
        for index, file in enumerate(("text", "text.ctc", "text.prev"))
    }
    locations = write_ark(directory / "data_wav.ark", audio)
    return write_kaldi_files(
        directory, {"wav.scp": locations, "utt2spk": {name: name for name in rows}, **texts}
    )
