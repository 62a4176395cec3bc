"""The interface of `espnet2.bin.asr_inference.Speech2Text`, on voxmake's beam search."""

from pathlib import Path
from typing import Any, Self

import torch

from voxmake.data.utterances import UtteranceSet
from voxmake.espnet import s2t_inference
from voxmake.espnet.arguments import (
    PRECISION_BY_DTYPE,
    Hypothesis,
    check_arguments,
    convert_speech,
    resolve_bundle,
)
from voxmake.inference.decode import DecodeOptions, decode_utterances
from voxmake.inference.inputs import AudioArray
from voxmake.inference.loaded_model import LoadedModel
from voxmake.inference.options import resolve_decode_settings
from voxmake.models.bundle import Bundle
from voxmake.models.importers.espnet.convert import SPACE_TOKEN, get_token_list
from voxmake.models.importers.loading import load_bundle
from voxmake.text.tokenizer import WORD_MARK
from voxmake.utils.devices import resolve_device
from voxmake.utils.errors import UserError


class Speech2Text:
    """Joint CTC/attention beam search, with ESPnet's arguments, defaults and results.

    ESPnet has a second class of this name for OWSM. So `s2t_train_config`, or `from_pretrained` with a
    multitask model, creates an `s2t_inference.Speech2Text` instead.

    Args:
        asr_train_config: The model's `config.yaml`.
        asr_model_file: The model's weights.
        lm_train_config: A Transformer language model's `config.yaml`.
        lm_file: That language model's weights.
        bpemodel: The SentencePiece model, if it is not where the config says.
        device: `cpu`, `cuda` or `cuda:N`.
        dtype: `float32`, `bfloat16` or `float16`.
        beam_size: The number of hypotheses that the search keeps.
        ctc_weight: The weight of the CTC score. It is 1 for a model with no decoder.
        lm_weight: The weight of the language model, if there is one.
        penalty: The score added for each token.
        maxlenratio: As the setting `decode.max_length_ratio`.
        minlenratio: As the setting `decode.min_length_ratio`.
        nbest: The maximum number of results.
        token_type: If given, it must be the model's.
        batch_size: At most 1.
        **other_arguments: ESPnet's other arguments. A value that is not implemented raises UserError.
    """

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        is_multitask = any(isinstance(arg, Bundle) and arg.settings.model.multitask for arg in args)
        if is_multitask or "s2t_train_config" in kwargs:
            return s2t_inference.Speech2Text(*args, **kwargs)  # type: ignore[arg-type]
        return super().__new__(cls)

    def __init__(
        self,
        asr_train_config: str | Path | Bundle,
        asr_model_file: str | Path | None = None,
        *,
        lm_train_config: str | Path | None = None,
        lm_file: str | Path | None = None,
        bpemodel: str | Path | None = None,
        device: str = "cpu",
        dtype: str = "float32",
        beam_size: int = 20,
        ctc_weight: float = 0.5,
        lm_weight: float = 1.0,
        penalty: float = 0.0,
        maxlenratio: float = 0.0,
        minlenratio: float = 0.0,
        nbest: int = 1,
        token_type: str | None = None,
        batch_size: int = 1,
        **other_arguments: object,
    ) -> None:
        check_arguments(other_arguments | {"batch_size": max(1, batch_size)}, dtype, nbest)
        bundle = resolve_bundle(asr_train_config, asr_model_file, bpemodel, lm_train_config, lm_file)
        if bundle.settings.model.multitask:
            raise UserError(
                "This is an OWSM-CTC model. Name its files as s2t_train_config and s2t_model_file."
            )
        model_token_type = bundle.tokenizer.type.replace("unigram", "bpe")
        if token_type not in (None, model_token_type):
            raise UserError(f"token_type is {token_type}, but the model's is {model_token_type}. Omit it.")
        self._loaded = LoadedModel.from_bundle(bundle, resolve_device(device), PRECISION_BY_DTYPE[dtype])
        self._options = DecodeOptions(nbest)
        overrides = {
            "search": "joint",
            "beam": beam_size,
            "ctc_weight": ctc_weight if bundle.model.decoder else 1.0,
            "lm_weight": lm_weight if bundle.lm else 0.0,
            "length_bonus": penalty,
            "max_length_ratio": maxlenratio,
            "min_length_ratio": minlenratio,
        }
        self._settings = resolve_decode_settings(self._loaded, overrides)
        self.token_list = [
            _to_espnet_token(token, bundle.tokenizer.type) for token in get_token_list(bundle.tokenizer)
        ]

    @classmethod
    def from_pretrained(cls, model_tag: str | Path | None = None, **kwargs: Any) -> Self:
        """`model_tag` is any model that `voxmake.load` takes. `kwargs` go to the constructor."""
        return cls(load_bundle(model_tag), **kwargs) if model_tag else cls(**kwargs)

    def __call__(self, speech: AudioArray) -> list[tuple[str, list[str], list[int], Hypothesis]]:
        """Decode one utterance, (samples,) at the model's sample rate, without cutting it, as ESPnet does.

        Returns:
            The n-best list. Each entry has the text, the tokens, their ids and the hypothesis.
        """
        loaded = self._loaded
        utterances = UtteranceSet.from_arrays([convert_speech(speech, loaded.model.sample_rate)[:].copy()])
        (result,) = decode_utterances(
            loaded.model, utterances, self._settings, self._options, loaded.fusion, loaded.precision
        )
        eos_id = loaded.model.eos_id
        return [
            (
                loaded.bundle.tokenizer.decode(token_ids),
                [self.token_list[token_id] for token_id in token_ids],
                token_ids,
                Hypothesis(torch.tensor([eos_id, *token_ids, eos_id]), torch.tensor(score)),
            )
            for token_ids, score in result.hypotheses
        ]


def _to_espnet_token(token: str, tokenizer_type: str) -> str:
    if tokenizer_type == "char":
        return token.replace(WORD_MARK, SPACE_TOKEN)
    return token.removeprefix(WORD_MARK) if tokenizer_type == "word" else token
