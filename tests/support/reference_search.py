"""A naive joint CTC/attention beam search for one utterance, as an oracle.

It has no cache, no batch and no closed forms, and it runs until end detection or the last frame.
"""

import numpy as np
import torch

BLANK = 0


def compute_ctc_prefix_scores(log_probs, labels):
    """The log-probabilities that `labels` are a prefix of the output, and that they are the whole output."""
    if not labels:
        return 0.0, log_probs[:, BLANK].sum()
    states = [BLANK]
    for label in labels:
        states += [label, BLANK]
    states = np.array(states)
    can_skip = (states != BLANK) & (states != np.roll(states, 2))
    can_skip[:2] = False
    alpha = np.full(len(states), -np.inf)
    alpha[0] = 0.0
    prefix_score = -np.inf
    for frame in log_probs:
        from_previous = np.concatenate(([-np.inf], alpha[:-1]))
        entering = np.logaddexp(from_previous, np.where(can_skip, np.roll(alpha, 2), -np.inf))
        prefix_score = np.logaddexp(prefix_score, entering[-2] + frame[labels[-1]])
        alpha = np.logaddexp(alpha, entering) + frame[states]
    return prefix_score, np.logaddexp(alpha[-1], alpha[-2])


@torch.no_grad()
def run_reference_search(model, waveform, beam, ctc_weight, length_bonus=0.0):
    encoded, lengths = model.encode(torch.from_numpy(waveform)[None], torch.tensor([len(waveform)]))
    log_probs = model.compute_ctc_log_probs(encoded)[0].double().numpy()
    eos_id, pre_beam = model.eos_id, int(1.5 * beam)
    running = [(0.0, 0.0, [])]  # score, decoder score, tokens
    ended = []  # score, tokens, length with the start and end tokens
    for step in range(len(log_probs)):
        candidates = []
        for _, parent_decoder_score, tokens in running:
            logits = model.decoder(torch.tensor([[eos_id, *tokens]]), encoded, lengths)
            next_log_probs = logits[0, -1].log_softmax(-1)
            allowed_tokens = set(range(eos_id + 1))
            if 0 < ctc_weight < 1 and pre_beam < eos_id + 1:
                allowed_tokens = {*next_log_probs.topk(pre_beam).indices.tolist(), eos_id}
            if ctc_weight:
                allowed_tokens.discard(BLANK)
            for token in sorted(allowed_tokens):
                decoder_score = parent_decoder_score + next_log_probs[token].item()
                score = (1 - ctc_weight) * decoder_score + length_bonus * (step + 1)
                if ctc_weight and token == eos_id:
                    score += ctc_weight * compute_ctc_prefix_scores(log_probs, tokens)[1]
                elif ctc_weight:
                    score += ctc_weight * compute_ctc_prefix_scores(log_probs, [*tokens, token])[0]
                if score > -np.inf:
                    candidates.append((score, decoder_score, [*tokens, token]))
        best = sorted(candidates, reverse=True)[:beam]
        is_last_step = step == len(log_probs) - 1
        ended += [
            (score, tokens, step + 2) for score, _, tokens in best if tokens[-1] == eos_id or is_last_step
        ]
        running = [
            (score, decoder_score, tokens) for score, decoder_score, tokens in best if tokens[-1] != eos_id
        ]
        if not running or detect_end(ended, step):
            break
    return [token for token in max(ended)[1] if token not in (eos_id, BLANK)]


def detect_end(ended, step):
    """Whether the hypotheses of three consecutive lengths all ended far below the best one."""
    for length in (step, step - 1, step - 2):
        scores = [score for score, _, ended_length in ended if ended_length == length]
        if not scores or max(scores) >= max(ended)[0] - 10:
            return False
    return True
