"""A tiny Whisper with random weights, and transformers as the oracle for it."""

import string

import torch
from voxmake.config.loading import Config
from voxmake.pipeline.planning.planner import Planner

from support.snapshots.corpus import TABLE_CORPUS

SAMPLE_RATE = 16000
MERGES = [("\u0120", letter) for letter in "aeiou"] + [("t", "h")]
LANGUAGES = ("en", "de", "ur")
TIMESTAMP_COUNT = 4
CONTEXT_SIZE = 96


def save_tiny_whisper(directory, mel_count=80, is_multilingual=True, languages=LANGUAGES, **overrides):
    """Save a model in transformers' format. It emits only letters and spaces, which depend on the audio."""
    import tokenizers
    import transformers

    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    names = ["endoftext", "startoftranscript", *languages, "translate", "transcribe"]
    names += ["startoflm", "startofprev", "nospeech", "notimestamps"]
    ids = {name: token_id for token_id, name in enumerate(names, start=len(pieces))}
    tokenizer = transformers.WhisperTokenizer(
        vocab={piece: token_id for token_id, piece in enumerate(pieces)}, merges=MERGES
    )
    tokenizer.add_tokens([f"<|{name}|>" for name in names], special_tokens=True)
    vocab_size = len(tokenizer) + TIMESTAMP_COUNT
    end_ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), ids["endoftext"])
    token_ids = end_ids | {"decoder_start_token_id": ids["startoftranscript"]}
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 2, "max_target_positions": CONTEXT_SIZE}
    for stack, head_count in (("encoder", 1), ("decoder", 2)):
        sizes |= {f"{stack}_attention_heads": head_count, f"{stack}_ffn_dim": 24}
    config = transformers.WhisperConfig(
        vocab_size=vocab_size, num_mel_bins=mel_count, **token_ids, **sizes | {"init_std": 0.7} | overrides
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    # Without this, the token that is padding too would have no embedding, and no text would end.
    torch.nn.init.normal_(model.proj_out.weight.data[ids["endoftext"]], std=config.init_std)
    letters = set(string.ascii_lowercase + "\u0120")
    allowed_ids = {ids["endoftext"], *(index for index, piece in enumerate(pieces) if set(piece) <= letters)}
    multilingual_options = {
        "lang_to_id": {f"<|{code}|>": ids[code] for code in languages},
        "task_to_id": {task: ids[task] for task in ("transcribe", "translate")},
    }
    model.generation_config = transformers.GenerationConfig(
        **token_ids,
        **multilingual_options if is_multilingual else {},
        is_multilingual=is_multilingual,
        no_timestamps_token_id=ids["notimestamps"],
        prev_sot_token_id=ids["startofprev"],
        suppress_tokens=sorted(set(range(vocab_size)) - allowed_ids),
        begin_suppress_tokens=[pieces.index("\u0120"), ids["endoftext"]],
    )
    model.save_pretrained(directory)
    extractor = transformers.WhisperFeatureExtractor(feature_size=mel_count)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(directory)
    return directory


def plan_whisper_experiment(source, language="urdu", **changes):
    """Return `get_experiment` for the recipes `changed`, from `source`, and `derived`, from that."""
    base = {"extends": "quick", "languages": [language], "corpus": TABLE_CORPUS}
    changed = {"extends": "base", "train": None} | changes
    changed["model"] = {"from": str(source)} | changes.get("model", {})
    derived = {"extends": "base", "model": {"from": f"results/changed/{language}/model"}, "train": None}
    config = Config({"recipes": {"base": base, "changed": changed, "derived": derived}})
    return Planner(config).get_experiment


def generate_with_transformers(source, waveforms, prompt=None, **options):
    """Return the text of transformers' greedy search for each waveform."""
    import transformers

    model = transformers.WhisperForConditionalGeneration.from_pretrained(source)
    processor = transformers.WhisperProcessor.from_pretrained(source)
    features = processor(waveforms, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    if prompt:
        options["prompt_ids"] = processor.get_prompt_ids(prompt, return_tensors="pt")
    texts = processor.batch_decode(model.generate(features, **options), skip_special_tokens=True)
    return [" ".join(text.split()) for text in texts]
