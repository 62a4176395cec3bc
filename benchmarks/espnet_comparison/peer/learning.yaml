# ../learning.yaml in ESPnet's terms. learning.py adds the seed, the length of training and batch_bins.
frontend_conf: {n_fft: 512, win_length: 400, hop_length: 160, n_mels: 32}
normalize: global_mvn
specaug: specaug
specaug_conf:
  time_warp_window: 5
  time_warp_mode: bicubic
  num_freq_mask: 1
  freq_mask_width_range: [0, 5]
  num_time_mask: 1
  time_mask_width_ratio_range: [0.0, 0.05]
encoder: e_branchformer
encoder_conf:
  input_layer: conv2d8
  num_blocks: 2
  output_size: 64
  attention_heads: 2
  attention_layer_type: rel_selfattn
  pos_enc_layer_type: rel_pos
  rel_pos_type: latest
  use_ffn: true
  macaron_ffn: true
  linear_units: 64
  cgmlp_linear_units: 192
  cgmlp_conv_kernel: 7
  merge_conv_kernel: 3
  dropout_rate: 0.1
  positional_dropout_rate: 0.1
  attention_dropout_rate: 0.1
decoder: transformer
decoder_conf:
  num_blocks: 1
  attention_heads: 2
  linear_units: 128
  dropout_rate: 0.1
  positional_dropout_rate: 0.1
  self_attention_dropout_rate: 0.1
  src_attention_dropout_rate: 0.1
model_conf: {ctc_weight: 0.3, lsm_weight: 0.1, report_cer: false, report_wer: false}
token_type: word
batch_type: numel
accum_grad: 2
optim: adam
optim_conf: {lr: 0.004, weight_decay: 1.0e-6}
grad_clip: 5
scheduler: warmuplr
scheduler_conf: {warmup_steps: 200}
best_model_criterion: [[valid, acc, max]]
keep_nbest_models: 5

# These do not affect the result.
ngpu: 0
num_workers: 0
num_att_plot: 0
use_matplotlib: false
use_tensorboard: false
resume: true
