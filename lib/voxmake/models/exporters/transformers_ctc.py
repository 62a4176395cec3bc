"""Exports a fine-tuned upstream and its CTC head as a transformers model, with its tokenizer."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from voxmake.config.model import ModelSettings
from voxmake.config.upstream import UpstreamInfo
from voxmake.config.upstream_architectures import (
    ParakeetArchitecture,
    Wav2Vec2Architecture,
    WhisperArchitecture,
)
from voxmake.models.bundle import Bundle
from voxmake.models.importers.huggingface_vocabulary import VOCABULARY_FILE
from voxmake.models.nn.upstreams.ctc_models import create_ctc_config, split_ctc_model
from voxmake.models.nn.upstreams.upstream import Upstream
from voxmake.text.tokenizer import BLANK_PIECE, UNKNOWN_ID, UNKNOWN_PIECE, WORD_MARK, Tokenizer
from voxmake.utils.errors import UserError

if TYPE_CHECKING:
    from transformers import SequenceFeatureExtractor

# `Wav2Vec2CTCTokenizer` loses any other when it is loaded.
WORD_DELIMITER = "|"


def write_transformers_ctc(bundle: Bundle, directory: Path) -> None:
    """Write an `AutoModelForCTC` to the new `directory`. It has neither the end token nor language models."""
    from transformers import AutoModelForCTC

    info, tokenizer = _get_exportable_upstream(bundle.settings.model), bundle.tokenizer
    pieces = [BLANK_PIECE, UNKNOWN_PIECE, *tokenizer.get_vocabulary()]
    model = AutoModelForCTC.from_config(create_ctc_config(info.architecture, len(pieces)))
    parts = split_ctc_model(model)
    upstream = Upstream(parts.backbone, info)
    upstream.frontend.load_state_dict(bundle.model.frontend.state_dict())
    upstream.encoder.load_state_dict(bundle.model.encoder.state_dict())
    parts.head_weight.copy_(bundle.model.ctc.weight.data[: len(pieces)])
    parts.head_bias.copy_(bundle.model.ctc.bias.data[: len(pieces)])
    model.save_pretrained(directory)
    _create_feature_extractor(info).save_pretrained(directory)
    if tokenizer.type == "char" and WORD_DELIMITER not in pieces:
        _write_character_tokenizer(pieces, directory)
    else:
        _write_subword_tokenizer(tokenizer, pieces, directory)


def _get_exportable_upstream(settings: ModelSettings) -> UpstreamInfo:
    info = settings.upstream.fetched if settings.upstream else None
    if not (info and settings.finetunes_upstream):
        reason = "Only a fine-tuned upstream is a transformers model, and this has voxmake's own encoder."
    elif isinstance(info.architecture, WhisperArchitecture):
        reason = "transformers has no CTC model on Whisper's encoder."
    elif info.upsampling > 1:
        reason = (
            "This model has a higher frame rate than transformers' Parakeet. Fine-tuning with model.from, "
            "and not model.upstream, keeps that rate."
        )
    else:
        return info
    raise UserError(f"{reason} Share its bundle, such as with `voxmake push`.")


def _create_feature_extractor(info: UpstreamInfo) -> "SequenceFeatureExtractor":
    from transformers import ParakeetFeatureExtractor, SeamlessM4TFeatureExtractor, Wav2Vec2FeatureExtractor

    architecture = info.architecture
    if isinstance(architecture, Wav2Vec2Architecture):
        return Wav2Vec2FeatureExtractor(do_normalize=info.standardizes, return_attention_mask=True)
    if isinstance(architecture, ParakeetArchitecture):
        return ParakeetFeatureExtractor(feature_size=architecture.num_mel_bins)
    return SeamlessM4TFeatureExtractor()


def _write_character_tokenizer(pieces: list[str], directory: Path) -> None:
    from transformers import Wav2Vec2CTCTokenizer

    path = directory / VOCABULARY_FILE
    ids = {WORD_DELIMITER if piece == WORD_MARK else piece: token_id for token_id, piece in enumerate(pieces)}
    path.write_text(json.dumps(ids))
    special_tokens = {"pad_token": BLANK_PIECE, "unk_token": UNKNOWN_PIECE}
    Wav2Vec2CTCTokenizer(path, bos_token=None, eos_token=None, **special_tokens).save_pretrained(directory)


def _write_subword_tokenizer(tokenizer: Tokenizer, pieces: list[str], directory: Path) -> None:
    """Parakeet's is the only tokenizer of subwords in transformers that decodes CTC paths."""
    import tokenizers
    from transformers import ParakeetTokenizer

    scores = dict(zip(pieces, map(tokenizer.get_score, range(len(pieces))), strict=True))
    if tokenizer.type == "bpe":
        # SentencePiece merges the neighbours whose concatenation has the highest score.
        merges = [
            (piece[:index], piece[index:])
            for piece in sorted(pieces, key=lambda piece: -scores[piece])
            for index in range(1, len(piece))
            if piece[:index] in scores and piece[index:] in scores
        ]
        ids = {piece: token_id for token_id, piece in enumerate(pieces)}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token=UNKNOWN_PIECE))
    else:
        backend = tokenizers.Tokenizer(tokenizers.models.Unigram(list(scores.items()), UNKNOWN_ID))
    prepend_scheme = "never" if tokenizer.type == "char" else "always"
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme)
    backend.decoder = tokenizers.decoders.Metaspace()
    backend.add_tokens([pieces[token_id] for token_id in tokenizer.tags.values() if tokenizer.type != "word"])
    exported = ParakeetTokenizer(tokenizer_object=backend, pad_token=BLANK_PIECE, unk_token=UNKNOWN_PIECE)
    exported.save_pretrained(directory)
