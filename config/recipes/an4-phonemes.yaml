# AN4 as IPA, by LibriTTS's method.
extends: an4-base
# In capitals, eSpeak NG would spell out some of the words.
text: {lowercase: true}
phonemes: {espeak: en-us}
tokens: {type: word}
