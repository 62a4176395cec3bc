# The Microsoft recipe's default: a Conformer on the features of a frozen HuBERT.
extends: microsoft-fbank
tokens: {size: 200}
model:
  upstream: {name: facebook/hubert-large-ll60k, features: 80}
  normalize: none
  encoder: {subsampling: 2}
train:
  epochs: 40
  patience: 5
  # 4 batches of 2M elements.
  batch_s: 450
  buckets: 4
  init: xavier
  # The upstream's layers would take 1.1 TB per language.
  cache_gb: 0
  optimizer: {lr: 0.005, warmup_steps: 30000, clip_norm: 5}
  keep_best: 5
  mixed_precision: false
average: {best: 5}
