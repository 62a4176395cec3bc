# A faster recipe for Kathbath. It has not been trained on Kathbath; docs/figures.md has its ablation on small corpora.
extends: kathbath
# Characters would not fit in 12.5 frames per second.
by_language:
  bengali: {tokens: {type: unigram}}
  gujarati: {tokens: {type: unigram}}
  sanskrit: {tokens: {size: 500}}
model:
  encoder:
    blocks: 10
    subsampling: 8
    subsampling_channels: [32, 64]
    cgmlp_kernel: 15
    merge_kernel: 7
    ffn_units: 768
    intermediate_ctc: [5]
  decoder: {blocks: 2, ffn_units: 1024}
train:
  buckets: 1
  intermediate_weight: 0.3
  optimizer: {type: muon, lr: 0.002, muon_lr: 0.01, weight_decay: 0.05, schedule: linear_decay, warmup_steps: 500}
  augment: {mask_with: mean}
