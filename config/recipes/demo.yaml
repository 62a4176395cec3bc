# Kathbath's reader and rules on a few minutes of synthetic speech, with a small hybrid model.
extends: kathbath
languages: [urdu]
corpus:
  name: demo
  synthesis: {train: 600, valid: 40, test: 40}
  train_parts: 2
tokens: {size: 80}
model:
  frontend: {n_mels: 40}
  encoder:
    blocks: 2
    width: 64
    ffn_units: 128
    cgmlp_units: 128
    cgmlp_kernel: 15
    merge_kernel: 7
    subsampling_channels: [8, 16]
    dropout: 0
    attention_dropout: 0
  decoder: {blocks: 1, ffn_units: 128, dropout: 0, attention_dropout: 0}
train:
  epochs: 16
  batch_s: 40
  buckets: 1
  optimizer: {type: muon, lr: 0.003, muon_lr: 0.02, weight_decay: 0.01, schedule: linear_decay, warmup_steps: 50}
  augment: {frequency_warp: 0.08, frequency_mask_bins: 6, time_masks: 2, mask_with: mean}
  keep_best: 3
  save_every_s: 10
average: {best: 3}
decode: {beam: 5}
