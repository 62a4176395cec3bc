# ESPnet's egs2/owsm_ctc_v3.1/s2t1: one model that recognises, translates and identifies the language.
languages: [multi]
corpus:
  name: owsm
  reader: owsm
  splits: {train: train_v3, valid: dev_v3, dev: dev_v3}
  train_parts: 512
  test_parts: 8
tasks: {window_s: 30}
durations: {min_s: 0.1, max_s: 30.5}
tokens: {type: unigram, size: 50002, sentences: 15000000}

model:
  frontend: {n_fft: 512, window: 400, hop: 160, n_mels: 80}
  normalize: global
  encoder:
    block: e_branchformer
    blocks: 27
    width: 1024
    heads: 16
    ffn_units: 4096
    cgmlp_units: 4096
    cgmlp_kernel: 31
    merge_kernel: 31
    positions: absolute
    subsampling: 8
    dropout: 0.1
    attention_dropout: 0.1
    intermediate_ctc: [6, 12, 15, 21]
    self_conditioning: true
  decoder: null
  multitask:
    window_s: 30
    prompt: {blocks: 4, width: 512, heads: 8, ffn_units: 2048, dropout: 0.1, attention_dropout: 0}
    prompted_blocks: [3, 6, 9, 12, 15, 18, 21, 24, 27]
    transcript_blocks: [6, 12, 15]

train:
  epochs: 45
  epoch_steps: 15000
  # 256 windows, 4 for each GPU.
  batch_s: 7680
  intermediate_weight: 0.8
  optimizer:
    type: adamw
    lr: 2.0e-4
    betas: [0.9, 0.98]
    eps: 1.0e-6
    schedule: inverse_sqrt
    warmup_steps: 60000
    warmup_knees: [[30000, 0.25]]
    clip_norm: 5
  augment:
    frequency_masks: 2
    frequency_mask_bins: 27
    time_masks: 10
    time_mask_share: 0.05
    mask_with: zero
    leading_silence_s: 30
    drop_prompt: 0.5
    drop_language: 0.5
  criterion: ctc_error
  other_criteria: [loss, latest]
  keep_best: 5
  mixed_precision: true
  seed: 2024
  # A checkpoint is 12 GB, and 63 GPUs wait for it.
  save_every_s: 1800
  nodes: 16
  gpus: 4
average: {best: 5}

decode: {search: greedy}
