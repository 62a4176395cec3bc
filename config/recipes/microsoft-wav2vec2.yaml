# The Microsoft recipe on a frozen wav2vec 2.0.
extends: microsoft
model:
  upstream: {name: facebook/wav2vec2-large-lv60}
  encoder: {ffn_units: 1024, conv_kernel: 31, attention_dropout: 0.1}
  decoder: {attention_dropout: 0.1}
train:
  epochs: 50
  # 2 batches of 2M elements.
  batch_s: 225
  buckets: 2
  init: pytorch
  optimizer: {lr: 0.002, weight_decay: 1.0e-6, warmup_steps: 5000}
  keep_best: 10
average: {best: 10}
