rule statistics:
    """Measure the mean and standard deviation of the features."""
    input:
        unpack(plan.declare_inputs("statistics")),
    output:
        directory("results/store/statistics/{stage}"),
    log:
        "results/store/logs/statistics/{stage}.log",
    benchmark:
        "results/store/logs/statistics/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    resources:
        **plan.declare_resources("statistics"),
    params:
        settings=plan.declare_settings("statistics"),
    shell:
        "python -m voxmake.pipeline.stages statistics --settings {params.settings:q}"
        " --manifest {input.manifest:q}"
        " --shards {input.shards:q}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule pretrained:
    """Fetch and convert the model that model.from names."""
    input:
        unpack(plan.declare_inputs("pretrained")),
    output:
        directory("results/store/pretrained/{stage}"),
    log:
        "results/store/logs/pretrained/{stage}.log",
    benchmark:
        "results/store/logs/pretrained/{stage}.benchmark.tsv"
    localrule: True
    conda:
        "../envs/voxmake.yaml"
    params:
        settings=plan.declare_settings("pretrained"),
    shell:
        "python -m voxmake.pipeline.stages pretrained --settings {params.settings:q} --output-directory {output:q} --log {log:q}"


rule upstream:
    """Fetch a self-supervised model."""
    input:
        unpack(plan.declare_inputs("upstream")),
    output:
        directory("results/store/upstream/{stage}"),
    log:
        "results/store/logs/upstream/{stage}.log",
    benchmark:
        "results/store/logs/upstream/{stage}.benchmark.tsv"
    localrule: True
    conda:
        "../envs/voxmake.yaml"
    params:
        settings=plan.declare_settings("upstream"),
    shell:
        "python -m voxmake.pipeline.stages upstream --settings {params.settings:q}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule features:
    """Cache a frozen upstream's output, if it fits on the disk."""
    input:
        unpack(plan.declare_inputs("features")),
    output:
        directory("results/store/features/{stage}"),
    log:
        "results/store/logs/features/{stage}.log",
    benchmark:
        "results/store/logs/features/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    threads: 8
    resources:
        **plan.declare_resources("features"),
    params:
        settings=plan.declare_settings("features"),
    shell:
        "python -m voxmake.pipeline.stages features --settings {params.settings:q}"
        " --upstream {input.upstream:q}"
        " --train-manifest {input.train_manifest:q}"
        " --valid-manifest {input.valid_manifest:q}"
        " --train-shards {input.train_shards:q}"
        " --valid-shards {input.valid_shards:q}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule train:
    """Train or resume, on every GPU that the job has."""
    input:
        unpack(plan.declare_inputs("train")),
    output:
        directory("results/store/train/{stage}"),
    log:
        "results/store/logs/train/{stage}.log",
    benchmark:
        "results/store/logs/train/{stage}.benchmark.tsv"
    # On one machine, every split is then prepared and checked first.
    priority: -1
    conda:
        "../envs/voxmake.yaml"
    threads: plan.declare_training_threads("train")
    resources:
        **plan.declare_resources("train"),
    params:
        settings=plan.declare_settings("train"),
        is_submitted=plan.is_submitted,
        run_link=str(get_run_link_path("results/store/train/{stage}")),
    shell:
        "python -m voxmake.pipeline.stages train --settings {params.settings:q}"
        " --tokenizer {input.tokenizer:q}"
        " --pretrained {input.pretrained:q}"
        " --upstream {input.upstream:q}"
        " --features {input.features:q}"
        " --initial-model {input.initial_model:q}"
        " --labels {input.labels:q}"
        " --statistics {input.statistics:q}"
        " --train-shards {input.train_shards:q}"
        " --valid-shards {input.valid_shards:q}"
        " --runs-directory results/store/runs"
        " --run-link {params.run_link:q}"
        " --threads {threads}"
        " --is-submitted {params.is_submitted}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule average:
    """Average the best epochs into a bundle."""
    input:
        unpack(plan.declare_inputs("average")),
    output:
        directory("results/store/average/{stage}"),
    log:
        "results/store/logs/average/{stage}.log",
    benchmark:
        "results/store/logs/average/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    resources:
        **plan.declare_resources("average"),
    params:
        settings=plan.declare_settings("average"),
    shell:
        "python -m voxmake.pipeline.stages average --settings {params.settings:q}"
        " --train-output {input.train_output:q}"
        " --tokenizer {input.tokenizer:q}"
        " --pretrained {input.pretrained:q}"
        " --upstream {input.upstream:q}"
        " --manifest {input.manifest:q}"
        " --runs-directory results/store/runs"
        " --output-directory {output:q}"
        " --log {log:q}"
