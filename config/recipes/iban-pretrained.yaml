# Iban radio news on a pretrained encoder, with the test set and the word list of iban.
extends: quick-pretrained
languages: [iba]
corpus: {name: iban, reader: iban}
lm: {words: ["corpus:lang/dict/lexicon.txt"]}
train: {minutes: 65}
decode: {beam: 200}
