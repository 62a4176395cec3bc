# ESPnet's egs2/kathbath/asr1: one E-Branchformer model per language.
languages: [bengali, gujarati, hindi, kannada, malayalam, marathi, odia, punjabi, sanskrit, tamil, telugu, urdu]
corpus: {name: kathbath, reader: kathbath, train_parts: 8}
durations: {min_s: 0.1, max_s: 30}
tokens: {type: unigram, size: 500}
by_language:
  bengali: {tokens: {type: char}}
  gujarati: {tokens: {type: char}}
  sanskrit: {tokens: {size: 200}}
model:
  frontend: {n_fft: 512, window: 400, hop: 160, n_mels: 80}
  normalize: global
  encoder:
    block: e_branchformer
    blocks: 12
    width: 256
    heads: 4
    ffn_units: 1024
    cgmlp_units: 1024
    cgmlp_kernel: 31
    merge_kernel: 31
    dropout: 0.1
    attention_dropout: 0.1
  decoder: {blocks: 6, heads: 4, ffn_units: 2048, dropout: 0.1, attention_dropout: 0.1}
train:
  epochs: 70
  # The published update is 4 batches of 10M elements, counting samples and tokens times the vocabulary.
  # At 5 tokens per second, each holds 540 s of audio.
  batch_s: 2160
  buckets: 4
  ctc_weight: 0.3
  label_smoothing: 0.1
  optimizer: {type: adam, lr: 0.002, weight_decay: 1.0e-6, schedule: inverse_sqrt, warmup_steps: 15000, clip_norm: 5}
  augment:
    time_warp: 5
    frequency_masks: 2
    frequency_mask_bins: 27
    time_masks: 5
    time_mask_share: 0.05
    mask_with: zero
  criterion: accuracy
  keep_best: 10
  mixed_precision: true
  seed: 2022
average: {best: 10}
decode: {search: joint, beam: 20, ctc_weight: 0.3, whole_s: 60}
