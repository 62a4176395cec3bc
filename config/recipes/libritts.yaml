# ESPnet's egs2/libritts/asr1: from speech to IPA, with stress and punctuation.
languages: [en]
corpus: {name: libritts, reader: libritts, train_parts: 8}
durations: {min_s: 0.1, max_s: 30}
phonemes: {espeak: en-us}
tokens: {type: unigram, size: 100}
model:
  frontend: {n_fft: 512, window: 512, hop: 160, n_mels: 80}
  normalize: global
  encoder:
    block: e_branchformer
    blocks: 17
    width: 512
    heads: 8
    ffn_units: 1024
    cgmlp_units: 3072
    cgmlp_kernel: 31
    merge_kernel: 31
    dropout: 0.1
    attention_dropout: 0.1
    layer_drop: 0.1
  decoder: {blocks: 6, heads: 8, ffn_units: 2048, dropout: 0.1, attention_dropout: 0.1, layer_drop: 0.2}
train:
  epochs: 70
  # The published update is 8 batches of 10M elements. At 13 tokens per second, each holds 580 s of audio.
  batch_s: 4640
  buckets: 8
  ctc_weight: 0.6
  label_smoothing: 0.1
  optimizer: {type: adam, lr: 0.005, weight_decay: 1.0e-6, schedule: inverse_sqrt, warmup_steps: 40000, clip_norm: 5}
  augment:
    speeds: [0.9, 1.0, 1.1]
    time_warp: 5
    frequency_masks: 2
    frequency_mask_bins: 27
    time_masks: 10
    time_mask_share: 0.05
    mask_with: zero
  criterion: accuracy
  keep_best: 10
  mixed_precision: true
  gpus: 2
average: {best: 10}
decode: {search: joint, beam: 15, ctc_weight: 0.2, whole_s: 60}
