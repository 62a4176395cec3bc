rule phonemize:
    """Replace a split's text with phonemes."""
    input:
        unpack(plan.declare_inputs("phonemize")),
    output:
        directory("results/store/phonemize/{stage}"),
    log:
        "results/store/logs/phonemize/{stage}.log",
    benchmark:
        "results/store/logs/phonemize/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    threads: 8
    resources:
        **plan.declare_resources("phonemize"),
    params:
        settings=plan.declare_settings("phonemize"),
    shell:
        "python -m voxmake.pipeline.stages phonemize --settings {params.settings:q}"
        " --manifest {input.manifest:q}"
        " --threads {threads}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule tasks:
    """Write a multitask split's text, text.ctc and text.prev."""
    input:
        unpack(plan.declare_inputs("tasks")),
    output:
        directory("results/store/tasks/{stage}"),
    log:
        "results/store/logs/tasks/{stage}.log",
    benchmark:
        "results/store/logs/tasks/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    resources:
        **plan.declare_resources("tasks"),
    params:
        settings=plan.declare_settings("tasks"),
    shell:
        "python -m voxmake.pipeline.stages tasks --settings {params.settings:q}"
        " --manifest {input.manifest:q}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule tokenizer:
    """Train SentencePiece."""
    input:
        unpack(plan.declare_inputs("tokenizer")),
    output:
        directory("results/store/tokenizer/{stage}"),
    log:
        "results/store/logs/tokenizer/{stage}.log",
    benchmark:
        "results/store/logs/tokenizer/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    resources:
        **plan.declare_resources("tokenizer"),
    params:
        settings=plan.declare_settings("tokenizer"),
    shell:
        "python -m voxmake.pipeline.stages tokenizer --settings {params.settings:q}"
        " --manifest {input.manifest:q}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule vocabulary:
    """Choose tokens for the training set, or extend a pretrained model's vocabulary."""
    input:
        unpack(plan.declare_inputs("vocabulary")),
    output:
        directory("results/store/vocabulary/{stage}"),
    log:
        "results/store/logs/vocabulary/{stage}.log",
    benchmark:
        "results/store/logs/vocabulary/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    resources:
        **plan.declare_resources("vocabulary"),
    params:
        settings=plan.declare_settings("vocabulary"),
    shell:
        "python -m voxmake.pipeline.stages vocabulary --settings {params.settings:q}"
        " --pretrained {input.pretrained:q}"
        " --manifest {input.manifest:q}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule labels:
    """Tokenize, and check that each utterance's labels fit its frames."""
    input:
        unpack(plan.declare_inputs("labels")),
    output:
        directory("results/store/labels/{stage}"),
    log:
        "results/store/logs/labels/{stage}.log",
    benchmark:
        "results/store/logs/labels/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    resources:
        **plan.declare_resources("labels"),
    params:
        settings=plan.declare_settings("labels"),
    shell:
        "python -m voxmake.pipeline.stages labels --settings {params.settings:q}"
        " --train-manifest {input.train_manifest:q}"
        " --valid-manifest {input.valid_manifest:q}"
        " --tokenizer {input.tokenizer:q}"
        " --pretrained {input.pretrained:q}"
        " --output-directory {output:q}"
        " --log {log:q}"
