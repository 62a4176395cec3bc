# Word tokens allow a low frame rate, and the time saved goes to stronger augmentation.
extends: an4-base
model:
  encoder: {blocks: 6, subsampling: 8, cgmlp_kernel: 5, intermediate_ctc: [3]}
train:
  epochs: 35
  intermediate_weight: 0.3
  optimizer: {weight_decay: 0.05}
  augment: {contrast: 0.2, blend: 0.3, frequency_masks: 3, time_masks: 4}
lm: {ngram: {order: 3}}
decode: {search: prefix, beam: 8, ngram_weight: 0.4, length_bonus: 1.0}
