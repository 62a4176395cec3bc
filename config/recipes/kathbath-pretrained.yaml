# The checkpoints behind ESPnet's published Kathbath results, scored as they are.
extends: kathbath
languages: [bengali, gujarati, hindi, kannada, malayalam, marathi, odia, punjabi, sanskrit, tamil, telugu, urdu]
train: null
by_language:
  bengali: {model: {from: viks66/asr_train_asr_raw_bengali_char}}
  gujarati: {model: {from: viks66/asr_train_asr_raw_gujarati_char}}
  hindi: {model: {from: viks66/asr_train_asr_raw_hindi_bpe500}}
  kannada: {model: {from: viks66/asr_train_asr_raw_kannada_bpe500}}
  malayalam: {model: {from: viks66/asr_train_asr_raw_malayalam_bpe500}}
  marathi: {model: {from: viks66/asr_train_asr_raw_marathi_bpe500}}
  odia: {model: {from: viks66/asr_train_asr_raw_odia_bpe500}}
  punjabi: {model: {from: viks66/asr_train_asr_raw_punjabi_bpe500}}
  sanskrit: {model: {from: viks66/asr_train_asr_raw_sanskrit_bpe500}}
  tamil: {model: {from: viks66/asr_train_asr_raw_tamil_bpe500}}
  telugu: {model: {from: viks66/asr_train_asr_raw_telugu_bpe500}}
  urdu: {model: {from: viks66/asr_train_asr_raw_urdu_bpe500}}
