# Iban radio news from scratch, on the test set for which Kaldi and ESPnet publish results.
extends: quick
languages: [iba]
corpus: {name: iban, reader: iban}
# Kaldi's systems use this lexicon too. Only its words are read, and not their pronunciations.
lm: {words: ["corpus:lang/dict/lexicon.txt"]}
train:
  minutes: 52
  # There are only 15 speakers to train on, so these vary the voice and the channel more than quick does.
  augment: {frequency_warp: 0.11, gain: 0.5, tilt: 0.5}
decode: {beam: 200}
