# The Microsoft corpus's reader and rules on a few minutes of synthetic speech, with both language models.
extends: demo
languages: [te]
corpus: {name: demo-microsoft, reader: microsoft}
model:
  encoder: {block: conformer, conv_kernel: 15}
lm:
  ngram: {order: 3}
  transformer: {embedding: 32, width: 64, heads: 4, ffn_units: 128, blocks: 2}
  train:
    epochs: 8
    batch_tokens: 500
    optimizer: {lr: 0.005, schedule: linear_decay, warmup_steps: 20}
    average: 2
decode: {tune: true}
