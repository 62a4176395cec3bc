# quick on a pretrained encoder, which is chosen with its layers and method for the corpus, the machine and the budget.
extends: quick
model:
  upstream: {name: auto, summed_layers: 1, features: 192}
  # The head on a frozen encoder. Its input has 50 frames a second.
  encoder:
    block: context_conv
    blocks: 4
    width: 192
    ffn_units: 288
    conv_kernel: 9
    subsampling: 2
    subsampling_channels: [8, 24]
    dropout: 0.1
train:
  # The encoder's output is cached, so only masks vary it. Stretching would cost as much as the head.
  augment: {time_stretch: 0, frequency_masks: 2, frequency_mask_bins: 64}
