# A small convolutional CTC model for AN4's 38 minutes of speech. Its 25 frames per second also suit smaller tokens.
languages: [en]
corpus: {name: an4, reader: an4, train_parts: 2}
tokens: {type: word}
model:
  frontend: {n_mels: 64}
  normalize: utterance
  encoder:
    block: gated_conv
    blocks: 5
    width: 112
    ffn_units: 224
    cgmlp_units: 224
    cgmlp_kernel: 11
    subsampling_channels: [8, 24]
    dropout: 0
  decoder: null
train:
  epochs: 30
  batch_s: 45
  optimizer: {type: muon, lr: 0.003, muon_lr: 0.02, weight_decay: 0.01, schedule: linear_decay, warmup_steps: 100}
  augment:
    speeds: [0.9, 1.0, 1.1]
    time_stretch: 0.15
    frequency_warp: 0.07
    gain: 0.5
    tilt: 0.5
    frequency_masks: 2
    frequency_mask_bins: 10
    time_masks: 2
    time_mask_share: 0.04
  criterion: latest
  keep_best: 5
  save_every_s: 60
average: {best: 5}
decode: {search: greedy}
