# ESPnet's egs2/microsoft_speech/asr1 on filter banks, with a Transformer LM and a 3-gram.
languages: [te, ta, gu, multi]
corpus: {name: microsoft, reader: microsoft, train_parts: 4}
durations: {min_s: 0.1, max_s: 20}
tokens: {type: unigram, size: 200}
by_language:
  multi: {tokens: {size: 400}}
model:
  frontend: {n_fft: 512, window: 400, hop: 160, n_mels: 80}
  normalize: global
  encoder:
    block: conformer
    blocks: 12
    width: 256
    heads: 4
    ffn_units: 2048
    conv_kernel: 15
    positions: latest
    subsampling: 4
    dropout: 0.1
    attention_dropout: 0
  decoder: {blocks: 6, heads: 4, ffn_units: 2048, dropout: 0.1, attention_dropout: 0}
train:
  epochs: 50
  # 2.5M elements, at 9 tokens per second.
  batch_s: 140
  ctc_weight: 0.3
  label_smoothing: 0.1
  # The peak of the published Noam schedule, 4 / sqrt(256 * 25000).
  optimizer: {type: adam, lr: 0.00158114, schedule: inverse_sqrt, warmup_steps: 25000, clip_norm: 3}
  augment:
    speeds: [0.9, 1.0, 1.1]
    time_warp: 5
    frequency_masks: 2
    frequency_mask_bins: 30
    time_masks: 2
    time_mask_frames: 40
    mask_with: zero
  criterion: accuracy
  keep_best: 10
  mixed_precision: true
average: {best: 10}
lm:
  ngram: {order: 3}
  transformer: {embedding: 128, width: 512, heads: 8, ffn_units: 2048, blocks: 16, dropout: 0.1, attention_dropout: 0}
  train:
    epochs: 25
    # 2 batches of 350,000 elements, at 200 per token.
    batch_tokens: 3500
    optimizer: {type: adam, lr: 0.001, schedule: inverse_sqrt, warmup_steps: 25000, clip_norm: 5}
    average: 10
# The published n-gram weight assumed another scale and other units, so the weights are tuned.
decode: {search: joint, beam: 10, ctc_weight: 0.5, lm_weight: 0.3, ngram_weight: 0.3, tune: true}
