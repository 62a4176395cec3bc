rule lm_text:
    """Collect the transcripts and the files in lm.text."""
    input:
        unpack(plan.declare_inputs("lm_text")),
    output:
        directory("results/store/lm_text/{stage}"),
    log:
        "results/store/logs/lm_text/{stage}.log",
    benchmark:
        "results/store/logs/lm_text/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    threads: 8
    resources:
        **plan.declare_resources("lm_text"),
    params:
        settings=plan.declare_settings("lm_text"),
    shell:
        "python -m voxmake.pipeline.stages lm_text --settings {params.settings:q}"
        " --train-manifests {input.train_manifests:q}"
        " --valid-manifest {input.valid_manifest:q}"
        " --test-manifests {input.test_manifests:q}"
        " --tokenizer {input.tokenizer:q}"
        " --threads {threads}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule word_list:
    """Clean the words of one file in lm.words."""
    input:
        unpack(plan.declare_inputs("word_list")),
    output:
        directory("results/store/word_list/{stage}"),
    log:
        "results/store/logs/word_list/{stage}.log",
    benchmark:
        "results/store/logs/word_list/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    threads: 8
    resources:
        **plan.declare_resources("word_list"),
    params:
        settings=plan.declare_settings("word_list"),
    shell:
        "python -m voxmake.pipeline.stages word_list --settings {params.settings:q}"
        " --index {input.index:q}"
        " --tokenizer {input.tokenizer:q}"
        " --threads {threads}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule ngram:
    """Estimate an n-gram, or read an ARPA file."""
    input:
        unpack(plan.declare_inputs("ngram")),
    output:
        directory("results/store/ngram/{stage}"),
    log:
        "results/store/logs/ngram/{stage}.log",
    benchmark:
        "results/store/logs/ngram/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    resources:
        **plan.declare_resources("ngram"),
    params:
        settings=plan.declare_settings("ngram"),
    shell:
        "python -m voxmake.pipeline.stages ngram --settings {params.settings:q}"
        " --lm-text {input.lm_text:q}"
        " --word-lists {input.word_lists:q}"
        " --tokenizer {input.tokenizer:q}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule train_lm:
    """Train or resume the Transformer LM."""
    input:
        unpack(plan.declare_inputs("train_lm")),
    output:
        directory("results/store/train_lm/{stage}"),
    log:
        "results/store/logs/train_lm/{stage}.log",
    benchmark:
        "results/store/logs/train_lm/{stage}.benchmark.tsv"
    conda:
        "../envs/voxmake.yaml"
    threads: plan.declare_training_threads("train_lm")
    resources:
        **plan.declare_resources("train_lm"),
    params:
        settings=plan.declare_settings("train_lm"),
        is_submitted=plan.is_submitted,
        run_link=str(get_run_link_path("results/store/train_lm/{stage}")),
    shell:
        "python -m voxmake.pipeline.stages train_lm --settings {params.settings:q}"
        " --lm-text {input.lm_text:q}"
        " --tokenizer {input.tokenizer:q}"
        " --runs-directory results/store/runs"
        " --run-link {params.run_link:q}"
        " --threads {threads}"
        " --is-submitted {params.is_submitted}"
        " --output-directory {output:q}"
        " --log {log:q}"


rule fuse:
    """Add the language models to the bundle."""
    input:
        unpack(plan.declare_inputs("fuse")),
    output:
        directory("results/store/fuse/{stage}"),
    log:
        "results/store/logs/fuse/{stage}.log",
    benchmark:
        "results/store/logs/fuse/{stage}.benchmark.tsv"
    localrule: True
    conda:
        "../envs/voxmake.yaml"
    params:
        settings=plan.declare_settings("fuse"),
    shell:
        "python -m voxmake.pipeline.stages fuse --settings {params.settings:q}"
        " --model {input.model:q}"
        " --transformer {input.transformer:q}"
        " --ngram {input.ngram:q}"
        " --output-directory {output:q}"
        " --log {log:q}"
