# w2v-BERT 2.0, fine-tuned under CTC over characters, for a GPU. It has not been trained on Kathbath.
extends: kathbath
tokens: {type: char}
model:
  upstream: {name: facebook/w2v-bert-2.0}
  encoder: {block: upstream, dropout: 0.05, attention_dropout: 0}
  normalize: none
  decoder: null
train:
  epochs: 10
  batch_s: 400
  buckets: 2
  optimizer: {type: adamw, lr: 5.0e-5, weight_decay: 0.01, schedule: linear_decay, warmup_steps: 1000, clip_norm: 1}
  # The masks apply to the 1,024 inputs of the first layer.
  augment: {time_warp: 0, frequency_mask_bins: 64, time_masks: 3}
  criterion: ctc_error
  keep_best: 3
  max_restarts: 2
  activation_checkpointing: true
average: {best: 3}
decode: {search: auto, beam: 96, whole_s: 30}
