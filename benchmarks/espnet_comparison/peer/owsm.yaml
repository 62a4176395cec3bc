# The network of config/recipes/owsm-ctc.yaml, in ESPnet's words.
token_type: bpe
bpemodel: bpe.model
init: null
input_size: null
frontend: default
frontend_conf: {fs: 16k, n_fft: 512, win_length: 400, hop_length: 160}
specaug: null
normalize: null
preprocessor: s2t_ctc
preprocessor_conf: {fs: 16000, speech_length: 30, speech_init_silence: 30}
encoder: e_branchformer_ctc
encoder_conf:
  output_size: 1024
  attention_heads: 16
  num_blocks: 27
  linear_units: 4096
  cgmlp_linear_units: 4096
  merge_conv_kernel: 31
  input_layer: conv2d8
  attention_layer_type: selfattn
  pos_enc_layer_type: abs_pos
  use_ffn: true
  macaron_ffn: true
  use_sdpa: true
  interctc_layer_idx: [6, 12, 15, 21]
  interctc_use_conditioning: true
  use_cross_attention: [false, false, true, false, false, true, false, false, true, false, false, true, false, false,
    true, false, false, true, false, false, true, false, false, true, false, false, true]
promptencoder: transformer
promptencoder_conf: {output_size: 512, attention_heads: 8, linear_units: 2048, num_blocks: 4, use_flash_attn: false}
ctc_conf: {}
model: espnet_ctc
model_conf: {interctc_weight: 0.8, ctc_asr_only: [true, true, true, false, false], sym_na: <na>}
