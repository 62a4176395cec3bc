"""Runs in ESPnet's own environment, as the oracle.

For each directory that a line of standard input names, it runs the jobs in jobs.pt and writes results.pt.
"""

import argparse
import sys
import traceback
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import torch
import yaml
from espnet2.bin.asr_inference import Speech2Text
from espnet2.main_funcs.pack_funcs import unpack
from espnet2.tasks.asr import ASRTask
from espnet2.text.phoneme_tokenizer import PhonemeTokenizer


def make_single_batch(sequence):
    return sequence[None], torch.tensor([len(sequence)])


def evaluate_random_asr_model(directory, waveforms, labels):
    """Save random weights for the config in `directory`. Return per-utterance outputs, and gradients."""
    torch.manual_seed(0)
    model = ASRTask.build_model(
        argparse.Namespace(**yaml.safe_load(Path(directory, "config.yaml").read_text()))
    )
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.5, 2)
    torch.save(model.eval().state_dict(), Path(directory, "valid.acc.ave.pth"))
    outputs = []
    for waveform, tokens in zip(waveforms, labels, strict=True):
        speech, text = make_single_batch(waveform), make_single_batch(tokens)
        features, _ = (
            model.normalize(*model.frontend(*speech)) if model.normalize else model.frontend(*speech)
        )
        encoded, encoder_lengths = model.encode(*speech)
        decoder_inputs = torch.cat((torch.tensor([model.sos]), tokens))[None]
        logits, _ = model.decoder(encoded, encoder_lengths, decoder_inputs, text[1] + 1)
        outputs.append(
            [tensor[0].detach() for tensor in (features, encoded, logits, model(*speech, *text)[0])]
        )
    model.double()
    for waveform, tokens in zip(waveforms, labels, strict=True):
        with patch.object(torch.Tensor, "float", torch.Tensor.double):
            model(*make_single_batch(waveform.double()), *make_single_batch(tokens))[0].backward()
    return outputs, {
        name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None
    }


def compute_random_ctc_log_probs(directory, waveform):
    """Save random weights for the config in `directory`, and return the CTC output that decoding uses."""
    torch.manual_seed(0)
    model, _ = ASRTask.build_model_from_file(Path(directory, "config.yaml"))
    torch.save(model.eval().state_dict(), Path(directory, "valid.acc.ave.pth"))
    return model.ctc.log_softmax(model.encode(*make_single_batch(waveform))[0]).detach()


def evaluate_random_owsm_model(directory, waveforms, rows, recordings):
    """Save random weights for the OWSM-CTC config in `directory`. Return its loss, gradients and outputs."""
    from espnet2.bin import s2t_inference, s2t_inference_ctc
    from espnet2.tasks.s2t_ctc import S2TTask
    from espnet2.train.collate_fn import common_collate_fn

    torch.manual_seed(0)
    files = str(Path(directory, "config.yaml")), str(Path(directory, "valid.cer_ctc.ave.pth"))
    config = argparse.Namespace(**yaml.safe_load(Path(files[0]).read_text()))
    model = S2TTask.build_model(config).eval()
    with torch.no_grad():
        # Scale the weights, so that no tokens tie and the prompt and the conditioning affect the output.
        model.ctc.ctc_lo.weight *= 8
        model.ctc.ctc_lo.bias[0] += 6
        model.ctc.ctc_lo.bias[-3:] -= 30  # Training never has <sos>, <eos> or <sop> as a label.
        for name, weight in model.named_parameters():
            if "cross_attn.linear_out" in name or "conditioning" in name:
                weight *= 4
    torch.save(model.state_dict(), files[1])
    preprocess = S2TTask.build_preprocess_fn(config, train=False)
    examples = [
        ("", preprocess("", {"speech": waveform.numpy(), **row}))
        for waveform, row in zip(waveforms, rows, strict=True)
    ]
    batch = common_collate_fn(examples, float_pad_value=0.0, int_pad_value=-1)[1]
    loss = model(**batch)[0]
    loss.backward()
    (encoded, _), _ = model.encode(
        **{key: tensor for key, tensor in batch.items() if "text" not in key or "prev" in key}
    )
    speech2text = s2t_inference.Speech2Text(*files, generate_interctc_outputs=True, beam_size=3)
    task_prompts = [
        (row["text_prev"], *(f"{symbol}>" for symbol in row["text"].split(">")[:2])) for row in rows
    ]
    greedy = s2t_inference_ctc.Speech2TextGreedySearch(*files)
    return {
        "loss": loss.item(),
        "gradients": {name: parameter.grad for name, parameter in model.named_parameters()},
        "log_probs": model.ctc.log_softmax(encoded).detach(),
        "best_path": [
            speech2text.best_path(waveform, *task_prompt)
            for waveform, task_prompt in zip(batch["speech"][..., 0], task_prompts, strict=True)
        ],
        "searched": speech2text(batch["speech"][0, :, 0], *task_prompts[0])[0][0][2],
        "long": [speech2text.decode_long(waveform, 2, 0.8, "<deu>", "<st_eng>") for waveform in recordings],
        "batch": greedy.batch_decode(recordings, context_len_in_secs=0.4),
    }


def decode_pack(pack, waveforms, **options):
    files = unpack(pack, Path(pack).with_suffix(".unpacked"))
    speech2text = Speech2Text(**files, ctc_window_margin=0, **options)
    return [
        [(*result[:3], result[3].score.item()) for result in speech2text(waveform)] for waveform in waveforms
    ]


def phonemize_texts(texts):
    tokenizer = PhonemeTokenizer("espeak_ng_english_us_vits")
    return ["".join(tokenizer.text2tokens(text)).replace("<space>", " ") for text in texts]


def score_with_kenlm(arpa, sentences):
    """Each sentence's log10 probability, from the KenLM that flashlight-text includes."""
    from flashlight.lib.text.decoder.kenlm import KenLM
    from flashlight.lib.text.dictionary import Dictionary

    words = Dictionary(sorted({word for sentence in sentences for word in sentence}))
    model, totals = KenLM(arpa, words), []
    for sentence in sentences:
        state, total = model.start(False), 0.0
        for word in sentence:
            state, score = model.score(state, words.get_index(word))
            total += score
        totals.append(total + model.finish(state)[1])
    return totals


if __name__ == "__main__":
    for line in sys.stdin:
        with chdir(line.rstrip("\n")):
            try:
                jobs = torch.load("jobs.pt")
                torch.save([globals()[name](**arguments) for name, arguments in jobs], "results.pt")
            except Exception:
                traceback.print_exc()
        print(f"\nfinished {line}", end="", flush=True)
