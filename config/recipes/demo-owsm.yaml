# OWSM's format and rules on synthetic English, Spanish and German, with two directions of translation.
extends: owsm-ctc
corpus:
  name: demo-owsm
  synthesis: {train: 1500, valid: 60, test: 120}
  splits: {dev: null, test: test, test_known: test_known}
  train_parts: 2
  test_parts: 1
tasks: {window_s: 8}
durations: {max_s: 8}
tokens: {type: word, sentences: null}

model:
  frontend: {n_mels: 40}
  encoder:
    blocks: 4
    width: 64
    heads: 2
    ffn_units: 128
    cgmlp_units: 128
    cgmlp_kernel: 15
    merge_kernel: 3
    subsampling_channels: [8, 32]
    dropout: 0
    attention_dropout: 0
    intermediate_ctc: [2, 3]
  multitask:
    window_s: 8
    prompt: {blocks: 1, width: 32, heads: 2, ffn_units: 64, dropout: 0}
    prompted_blocks: [3]
    transcript_blocks: [2]

train:
  epochs: 16
  epoch_steps: 200
  batch_s: 56
  intermediate_weight: 0.5
  optimizer:
    type: muon
    # At three times this rate, the padding's extreme feature values can cause dead units in the subsampler.
    lr: 0.001
    muon_lr: 0.01
    weight_decay: 0.05
    schedule: linear_decay
    warmup_steps: 200
    warmup_knees: []
  augment:
    frequency_warp: 0.08
    frequency_mask_bins: 6
    time_masks: 2
    time_mask_share: 0.01
    mask_with: mean
    # With one sentence per window, a small model emits it at the window's edges, and fails on long audio.
    fill_window: 0.85
  keep_best: 2
  save_every_s: 60
  nodes: 1
  gpus: null
average: {best: 2}
