# LibriTTS's reader and rules on a few minutes of synthetic speech, with the demo's small model.
extends: demo
languages: [en]
corpus: {name: demo-libritts, reader: libritts, train_parts: 1}
phonemes: {espeak: en-us}
tokens: {size: 100}
model:
  encoder: {layer_drop: 0.05}
train: {ctc_weight: 0.6}
