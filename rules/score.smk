rule score:
    """Count a test set's errors."""
    input:
        unpack(plan.declare_inputs("score")),
    output:
        directory("results/store/score/{stage}"),
    log:
        "results/store/logs/score/{stage}.log",
    benchmark:
        "results/store/logs/score/{stage}.benchmark.tsv"
    localrule: True
    conda:
        "../envs/voxmake.yaml"
    params:
        settings=plan.declare_settings("score"),
    shell:
        "python -m voxmake.pipeline.stages score --settings {params.settings:q}"
        " --model {input.model:q}"
        " --manifest {input.manifest:q}"
        " --decode-outputs {input.decode_outputs:q}"
        " --lm-text {input.lm_text:q}"
        " --output-directory {output:q}"
        " --log {log:q}"
