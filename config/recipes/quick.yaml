# The base for your own recordings. Unset settings are chosen from the corpus, the machine and the time budget.
languages: [und]
adapt: true
corpus: {name: own, reader: listed, train_parts: 2}
group_validation: true
tokens: null
max_token_rate: 10
model:
  frontend: {n_mels: 64}
  normalize: utterance
  decoder: null
train:
  minutes: 30
  optimizer: {schedule: linear_decay}
  augment: {time_stretch: 0.1}
  max_restarts: 2
  criterion: latest
  keep_best: 4
  save_every_s: 60
  gpus: 1
average: {best: 4}
decode: {search: auto}
