rule tune:
    """Tune the search's weights on the validation set."""
    input:
        unpack(plan.declare_inputs("tune")),
    output:
        directory("results/store/tune/{stage}"),
    log:
        "results/store/logs/tune/{stage}.log",
    benchmark:
        "results/store/logs/tune/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    threads: 8
    resources:
        **plan.declare_resources("tune"),
    params:
        settings=plan.declare_settings("tune"),
    shell:
        "python -m voxmake.pipeline.stages tune --settings {params.settings:q}"
        " --model {input.model:q}"
        " --manifest {input.manifest:q}"
        " --shards {input.shards:q}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule decode:
    """Transcribe a test set."""
    input:
        unpack(plan.declare_inputs("decode")),
    output:
        directory("results/store/decode/{stage}"),
    log:
        "results/store/logs/decode/{stage}.log",
    benchmark:
        "results/store/logs/decode/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    threads: 8
    resources:
        **plan.declare_resources("decode"),
    params:
        settings=plan.declare_settings("decode"),
    shell:
        "python -m voxmake.pipeline.stages decode --settings {params.settings:q}"
        " --model {input.model:q}"
        " --manifest {input.manifest:q}"
        " --shards {input.shards:q}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule suspects:
    """Rank the training utterances by the disagreement between their text and audio."""
    input:
        unpack(plan.declare_inputs("suspects")),
    output:
        directory("results/store/suspects/{stage}"),
    log:
        "results/store/logs/suspects/{stage}.log",
    benchmark:
        "results/store/logs/suspects/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    threads: 8
    resources:
        **plan.declare_resources("suspects"),
    params:
        settings=plan.declare_settings("suspects"),
    shell:
        "python -m voxmake.pipeline.stages suspects --settings {params.settings:q}"
        " --model {input.model:q}"
        " --manifests {input.manifests:q}"
        " --shards {input.shards:q}"
        " --output-directory {output:q}"
        " --log {log:q}"
