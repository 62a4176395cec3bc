# `kathbath` and `kathbath-fast` on Iban, for equal numbers of epochs. docs/figures.md has the commands.
recipes:
  # The full models, for a GPU. The batch is a tenth of Kathbath's, and the warm-up keeps its share of the run.
  full:
    extends: kathbath
    languages: &languages [iba]
    corpus: &corpus {name: iban, reader: iban, train_parts: 2}
    tokens: &tokens {size: 200}
    train: {batch_s: 216, optimizer: {warmup_steps: 7000}}
  full-fast:
    extends: kathbath-fast
    languages: *languages
    corpus: *corpus
    tokens: *tokens
    train: {batch_s: 216, optimizer: {warmup_steps: 250}}

  # A quarter of the width and a third of the depth, for a CPU. Such short runs need lighter masks, and
  # short utterances: with all of them, `reduced` still outputs only blanks after 2,400 updates.
  reduced:
    extends: full
    durations: &short_durations {max_s: 8}
    model:
      encoder: {blocks: 4, width: 64, heads: 2, ffn_units: 256, cgmlp_units: 256}
      decoder: {blocks: 2, heads: 2, ffn_units: 512}
    train:
      <<: &small_training
        epochs: 30
        batch_s: 50
        buckets: 1
        augment: {frequency_mask_bins: 10, time_masks: 2}
        keep_best: 3
      optimizer: {warmup_steps: 1000}
    average: &small_average {best: 3}
  reduced-fast:
    extends: full-fast
    durations: *short_durations
    model:
      encoder:
        blocks: 3
        width: 64
        heads: 2
        ffn_units: 192
        cgmlp_units: 256
        subsampling_channels: [8, 16]
        intermediate_ctc: [2]
      decoder: {blocks: 1, heads: 2, ffn_units: 256}
    train: *small_training
    average: *small_average
