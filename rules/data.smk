rule download:
    """Fetch one archive, for all the languages in it. Compute nodes often have no internet."""
    output:
        "results/store/download/{stage}",
    log:
        "results/store/logs/download/{stage}.log",
    benchmark:
        "results/store/logs/download/{stage}.benchmark.tsv"
    wildcard_constraints:
        stage="[^/]+/.+",
    localrule: True
    conda:
        "../envs/voxmake.yaml"
    params:
        settings=plan.declare_settings("download"),
    shell:
        "python -m voxmake.pipeline.stages download --settings {params.settings:q}"
        " --archive {output:q}"
        " --log {log:q}"


rule synthesize:
    """Synthesize a demo's archives with eSpeak NG."""
    output:
        directory("results/store/synthesize/{stage}"),
    log:
        "results/store/logs/synthesize/{stage}.log",
    benchmark:
        "results/store/logs/synthesize/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    threads: 8
    resources:
        **plan.declare_resources("synthesize"),
    params:
        settings=plan.declare_settings("synthesize"),
    shell:
        "python -m voxmake.pipeline.stages synthesize --settings {params.settings:q}"
        " --threads {threads}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule index:
    """Verify an archive and index its members."""
    input:
        unpack(plan.declare_inputs("index")),
    output:
        directory("results/store/index/{stage}"),
    log:
        "results/store/logs/index/{stage}.log",
    benchmark:
        "results/store/logs/index/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    resources:
        **plan.declare_resources("index"),
    params:
        settings=plan.declare_settings("index"),
    shell:
        "python -m voxmake.pipeline.stages index --settings {params.settings:q}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule convert:
    """Convert one shard of a split to WAV. --notemp keeps the files."""
    input:
        unpack(plan.declare_inputs("convert")),
    output:
        temp(directory("results/store/convert/{stage}")),
    log:
        "results/store/logs/convert/{stage}.log",
    benchmark:
        "results/store/logs/convert/{stage}.benchmark.tsv"
    priority: plan.get_conversion_priority
    conda:
        "../envs/voxmake.yaml"
    threads: plan.get_conversion_threads
    resources:
        **plan.declare_resources("convert"),
    params:
        settings=plan.declare_settings("convert"),
    shell:
        "python -m voxmake.pipeline.stages convert --settings {params.settings:q}"
        " --index {input.index:q}"
        " --threads {threads}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule shard:
    """Pack a shard as FLAC. It has priority, so that little WAV is on disk at a time."""
    input:
        unpack(plan.declare_inputs("shard")),
    output:
        directory("results/store/shard/{stage}"),
    log:
        "results/store/logs/shard/{stage}.log",
    benchmark:
        "results/store/logs/shard/{stage}.benchmark.tsv"
    priority: 1
    conda:
        "../envs/voxmake.yaml"
    resources:
        **plan.declare_resources("shard"),
    params:
        settings=plan.declare_settings("shard"),
    shell:
        "python -m voxmake.pipeline.stages shard --settings {params.settings:q}"
        " --converted-audio {input.converted_audio:q}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule manifest:
    """Join a split's cleaned text to its audio, and reject invalid utterances."""
    input:
        unpack(plan.declare_inputs("manifest")),
    output:
        directory("results/store/manifest/{stage}"),
    log:
        "results/store/logs/manifest/{stage}.log",
    benchmark:
        "results/store/logs/manifest/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    resources:
        **plan.declare_resources("manifest"),
    params:
        settings=plan.declare_settings("manifest"),
    shell:
        "python -m voxmake.pipeline.stages manifest --settings {params.settings:q}"
        " --index {input.index:q}"
        " --shards {input.shards:q}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule pool:
    """Concatenate the manifests of a split's subsets."""
    input:
        unpack(plan.declare_inputs("pool")),
    output:
        directory("results/store/pool/{stage}"),
    log:
        "results/store/logs/pool/{stage}.log",
    benchmark:
        "results/store/logs/pool/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    resources:
        **plan.declare_resources("pool"),
    params:
        settings=plan.declare_settings("pool"),
    shell:
        "python -m voxmake.pipeline.stages pool --settings {params.settings:q}"
        " --manifests {input.manifests:q}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule summary:
    """Count each split's kept and rejected utterances."""
    input:
        unpack(plan.declare_inputs("summary")),
    output:
        directory("results/store/summary/{stage}"),
    log:
        "results/store/logs/summary/{stage}.log",
    benchmark:
        "results/store/logs/summary/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    resources:
        **plan.declare_resources("summary"),
    params:
        settings=plan.declare_settings("summary"),
    shell:
        "python -m voxmake.pipeline.stages summary --settings {params.settings:q}"
        " --manifests {input.manifests:q}"
        " --labels {input.labels:q}"
        " --unlabeled-manifests {input.unlabeled_manifests:q}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule check:
    """Fail if a test set's audio also occurs in the training set."""
    input:
        unpack(plan.declare_inputs("check")),
    output:
        directory("results/store/check/{stage}"),
    log:
        "results/store/logs/check/{stage}.log",
    benchmark:
        "results/store/logs/check/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    resources:
        **plan.declare_resources("check"),
    params:
        settings=plan.declare_settings("check"),
    shell:
        "python -m voxmake.pipeline.stages check --settings {params.settings:q}"
        " --train-manifests {input.train_manifests:q}"
        " --train-shards {input.train_shards:q}"
        " --valid-manifests {input.valid_manifests:q}"
        " --test-manifest {input.test_manifest:q}"
        " --test-shards {input.test_shards:q}"
        " --output-directory {output:q}"
        " --log {log:q}"
