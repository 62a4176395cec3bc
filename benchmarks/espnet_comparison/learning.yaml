# `kathbath`, reduced to learn AN4 in minutes on one core. peer/learning.yaml has the same settings for ESPnet.
extends: kathbath
languages: [en]
corpus: {name: an4, reader: an4, train_parts: 1}
tokens: {type: word}
model:
  frontend: {n_mels: 32}
  encoder:
    blocks: 2
    width: 64
    heads: 2
    ffn_units: 64
    cgmlp_units: 192
    cgmlp_kernel: 7
    merge_kernel: 3
    subsampling: 8
  decoder: {blocks: 1, heads: 2, ffn_units: 128}
train:
  epochs: 12
  epoch_steps: 100
  batch_s: 24
  buckets: 2
  optimizer: {lr: 0.004, warmup_steps: 200}
  augment: {frequency_masks: 1, frequency_mask_bins: 5, time_masks: 1}
  keep_best: 5
average: {best: 5}
