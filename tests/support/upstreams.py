"""Tiny transformers models with random weights."""

import copy
import json

import torch

VOCABULARY = {token: token_id for token_id, token in enumerate(["|", "a", "b", "c", "'", "[UNK]", "[PAD]"])}
TINY_ARCHITECTURE = {
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "conv_dim": [8] * 7,
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "layerdrop": 0.9,
    "initializer_range": 0.3,
}
LARGE_VARIANT = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
_CONFORMER_SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
_PARAKEET_ENCODER = _CONFORMER_SIZES | {"subsampling_conv_channels": 4, "initializer_range": 0.3}
# For each family but wav2vec 2.0's: the classes of the model and of its feature extractor, and the config.
TINY_FAMILIES = {
    "whisper": (
        "WhisperForConditionalGeneration",
        "WhisperFeatureExtractor",
        {
            "d_model": 16,
            "encoder_layers": 3,
            "encoder_attention_heads": 2,
            "encoder_ffn_dim": 24,
            "decoder_layers": 1,
            "decoder_attention_heads": 2,
            "decoder_ffn_dim": 8,
            "init_std": 0.3,
        },
    ),
    "w2v-bert": (
        "Wav2Vec2BertModel",
        "SeamlessM4TFeatureExtractor",
        _CONFORMER_SIZES | {"initializer_range": 0.3},
    ),
    "parakeet": (
        "ParakeetForCTC",
        "ParakeetFeatureExtractor",
        {"encoder_config": _PARAKEET_ENCODER, "vocab_size": 12, "pad_token_id": 11},
    ),
}


def save_tiny_family(directory, family, **overrides):
    """Save a model of `TINY_FAMILIES`, and return it and its feature extractor."""
    import transformers

    model_class_name, extractor_class_name, options = TINY_FAMILIES[family]
    model_class = getattr(transformers, model_class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**copy.deepcopy(options) | overrides)).eval()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.running_mean.normal_()
    extractor = getattr(transformers, extractor_class_name)(feature_size=overrides.get("num_mel_bins", 80))
    model.save_pretrained(directory)
    extractor.save_pretrained(directory)
    return model, extractor


def save_tiny_upstream(directory, model_type="wav2vec2", with_head=False, standardizes=True, **overrides):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type, **TINY_ARCHITECTURE | overrides, vocab_size=9, pad_token_id=6
    )
    auto_class = transformers.AutoModelForCTC if with_head else transformers.AutoModel
    auto_class.from_config(config).save_pretrained(directory)
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=standardizes)
    if with_head:
        (directory / "vocab.json").write_text(json.dumps(VOCABULARY))
        tokenizer = transformers.Wav2Vec2CTCTokenizer(
            str(directory / "vocab.json"), unk_token="[UNK]", pad_token="[PAD]"
        )
        extractor = transformers.Wav2Vec2Processor(extractor, tokenizer)
    extractor.save_pretrained(directory)
    return directory
