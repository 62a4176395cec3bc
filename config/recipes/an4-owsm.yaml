# OWSM-CTC's model on real speech. AN4's utterances are short, so several share a window.
extends: demo-owsm
languages: [en]
corpus: {name: an4, reader: an4, splits: [], synthesis: null}

model:
  frontend: {n_mels: 64}
  encoder: {blocks: 4, width: 96, ffn_units: 128, cgmlp_units: 192, cgmlp_kernel: 9, subsampling_channels: [8, 24], intermediate_ctc: [2]}

train:
  epochs: 20
  epoch_steps: 200
  intermediate_weight: 0.3
  augment:
    speeds: [0.9, 1.0, 1.1]
    time_stretch: 0.12
    frequency_warp: 0.07
    gain: 0.3
    tilt: 0.3
    frequency_mask_bins: 10
    time_masks: 4
    time_mask_share: 0.015
  criterion: latest
  other_criteria: []
  keep_best: 4
average: {best: 4}
