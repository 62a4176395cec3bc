# AN4's small model on a frozen wav2vec 2.0, which was trained on 960 hours of labelled LibriSpeech.
extends: an4-base
model:
  upstream: {name: facebook/wav2vec2-base-960h}
  encoder: {subsampling: 2, blocks: 3, dropout: 0.1}
train:
  epochs: 20
  augment: {speeds: [1.0], frequency_warp: 0, gain: 0, tilt: 0, frequency_mask_bins: 100}
