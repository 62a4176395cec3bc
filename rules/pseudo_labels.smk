rule segment:
    """Cut one part of corpus.unlabeled into a shard of utterances."""
    input:
        unpack(plan.declare_inputs("segment")),
    output:
        directory("results/store/segment/{stage}"),
    log:
        "results/store/logs/segment/{stage}.log",
    benchmark:
        "results/store/logs/segment/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    resources:
        **plan.declare_resources("segment"),
    params:
        settings=plan.declare_settings("segment"),
    shell:
        "python -m voxmake.pipeline.stages segment --settings {params.settings:q}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule acoustic_fingerprint:
    """Fingerprint a shard's utterances, so that copies of them can be found."""
    input:
        unpack(plan.declare_inputs("acoustic_fingerprint")),
    output:
        directory("results/store/acoustic_fingerprint/{stage}"),
    log:
        "results/store/logs/acoustic_fingerprint/{stage}.log",
    benchmark:
        "results/store/logs/acoustic_fingerprint/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    resources:
        **plan.declare_resources("acoustic_fingerprint"),
    params:
        settings=plan.declare_settings("acoustic_fingerprint"),
    shell:
        "python -m voxmake.pipeline.stages acoustic_fingerprint --settings {params.settings:q}"
        " --shards {input.shards:q}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule screen:
    """Leave out the segments that share audio with a split."""
    input:
        unpack(plan.declare_inputs("screen")),
    output:
        directory("results/store/screen/{stage}"),
    log:
        "results/store/logs/screen/{stage}.log",
    benchmark:
        "results/store/logs/screen/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    resources:
        **plan.declare_resources("screen"),
    params:
        settings=plan.declare_settings("screen"),
    shell:
        "python -m voxmake.pipeline.stages screen --settings {params.settings:q}"
        " --segments {input.segments:q}"
        " --train-manifest {input.train_manifest:q}"
        " --valid-manifest {input.valid_manifest:q}"
        " --train-fingerprints {input.train_fingerprints:q}"
        " --valid-fingerprints {input.valid_fingerprints:q}"
        " --test-fingerprints {input.test_fingerprints:q}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule pseudo_label:
    """Label one part's segments with the previous round's model."""
    input:
        unpack(plan.declare_inputs("pseudo_label")),
    output:
        directory("results/store/pseudo_label/{stage}"),
    log:
        "results/store/logs/pseudo_label/{stage}.log",
    benchmark:
        "results/store/logs/pseudo_label/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    threads: 8
    resources:
        **plan.declare_resources("pseudo_label"),
    params:
        settings=plan.declare_settings("pseudo_label"),
    shell:
        "python -m voxmake.pipeline.stages pseudo_label --settings {params.settings:q}"
        " --model {input.model:q}"
        " --manifest {input.manifest:q}"
        " --shards {input.shards:q}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule select_labels:
    """Add the most confident labels to the training manifest."""
    input:
        unpack(plan.declare_inputs("select_labels")),
    output:
        directory("results/store/select_labels/{stage}"),
    log:
        "results/store/logs/select_labels/{stage}.log",
    benchmark:
        "results/store/logs/select_labels/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    resources:
        **plan.declare_resources("select_labels"),
    params:
        settings=plan.declare_settings("select_labels"),
    shell:
        "python -m voxmake.pipeline.stages select_labels --settings {params.settings:q}"
        " --manifest {input.manifest:q}"
        " --pseudo-labels {input.pseudo_labels:q}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule select_round:
    """Choose the round with the lowest validation error."""
    input:
        unpack(plan.declare_inputs("select_round")),
    output:
        directory("results/store/select_round/{stage}"),
    log:
        "results/store/logs/select_round/{stage}.log",
    benchmark:
        "results/store/logs/select_round/{stage}.benchmark.tsv"
    localrule: True
    conda:
        "../envs/voxmake.yaml"
    params:
        settings=plan.declare_settings("select_round"),
    shell:
        "python -m voxmake.pipeline.stages select_round --settings {params.settings:q}"
        " --models {input.models:q}"
        " --train-outputs {input.train_outputs:q}"
        " --scores {input.scores:q}"
        " --selections {input.selections:q}"
        " --output-directory {output:q}"
        " --log {log:q}"
