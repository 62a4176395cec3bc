# These rules copy results from the store to results/<recipe>/. Each `.origin` file records the source.

SCORE_FILES = ["wer.tsv", "cer.tsv", "ter.tsv", "notes.txt"]


rule publish_model:
    input:
        unpack(plan.targets.request_model),
    output:
        model=directory("results/{recipe}/{lang}/model"),
        origin="results/{recipe}/{lang}/.origin-model",
    log:
        "results/store/logs/publish/{recipe}/{lang}/model.log",
    localrule: True
    conda:
        "../envs/voxmake.yaml"
    params:
        description=plan.targets.describe_model,
    shell:
        "python -m voxmake.pipeline.stages publish_model --bundle-directory {input.bundle:q} --description-json {params.description:q}"
        " --origin-file {output.origin:q} --output-directory {output.model:q} --log {log:q}"


rule publish_data:
    input:
        plan.targets.request_summary,
    output:
        multiext("results/{recipe}/{lang}/", "data.tsv", "rejected.tsv"),
        origin="results/{recipe}/{lang}/.origin-data",
    log:
        "results/store/logs/publish/{recipe}/{lang}/data.log",
    localrule: True
    conda:
        "../envs/voxmake.yaml"
    shell:
        "python -m voxmake.pipeline.stages publish --stage-directory {input:q} --origin-file {output.origin:q} --log {log:q}"


rule publish_suspects:
    input:
        plan.targets.request_suspects,
    output:
        "results/{recipe}/{lang}/suspects.tsv",
        origin="results/{recipe}/{lang}/.origin-suspects",
    log:
        "results/store/logs/publish/{recipe}/{lang}/suspects.log",
    localrule: True
    conda:
        "../envs/voxmake.yaml"
    shell:
        "python -m voxmake.pipeline.stages publish --stage-directory {input:q} --origin-file {output.origin:q} --log {log:q}"


rule publish_labels:
    input:
        unpack(plan.targets.request_pseudo_labels),
    output:
        "results/{recipe}/{lang}/pseudo_labels.tsv",
        origin="results/{recipe}/{lang}/.origin-labels",
    log:
        "results/store/logs/publish/{recipe}/{lang}/labels.log",
    localrule: True
    conda:
        "../envs/voxmake.yaml"
    params:
        recordings=plan.targets.locate_unlabeled,
    shell:
        "python -m voxmake.pipeline.stages publish_labels --bundle-directory {input.bundle:q} --selections {input.selections:q}"
        " --recordings-json {params.recordings:q} --origin-file {output.origin:q} --log {log:q}"


rule publish_test_set:
    input:
        unpack(plan.targets.request_scores),
    output:
        multiext("results/{recipe}/{lang}/{testset}/", *SCORE_FILES, "hyp.txt", "ref.txt", "errors.txt"),
        origin="results/{recipe}/{lang}/{testset}/.origin",
        recipe="results/{recipe}/{lang}/{testset}/.recipe.json",
    log:
        "results/store/logs/publish/{recipe}/{lang}/{testset}/scores.log",
    localrule: True
    conda:
        "../envs/voxmake.yaml"
    params:
        recipe=plan.targets.serialize_recipe,
    shell:
        "python -m voxmake.pipeline.stages publish --stage-directory {input.scores:q} --recipe-json {params.recipe:q}"
        " --origin-file {output.origin:q} --log {log:q}"


rule join_test_sets:
    input:
        unpack(plan.targets.list_test_set_tables),
        provenance=plan.targets.list_provenance_files,
    output:
        report("results/{recipe}/{lang}/wer.tsv", category="{recipe}", subcategory="{lang}"),
        multiext("results/{recipe}/{lang}/", *SCORE_FILES[1:]),
        origin="results/{recipe}/{lang}/.origin",
    log:
        "results/store/logs/publish/{recipe}/{lang}/scores.log",
    localrule: True
    conda:
        "../envs/voxmake.yaml"
    shell:
        "python -m voxmake.pipeline.stages join --tables {input.tables:q} --origin-file {output.origin:q} --log {log:q}"


rule join_languages:
    input:
        tables=plan.targets.list_language_tables,
        provenance=plan.targets.list_provenance_files,
    output:
        multiext("results/{recipe}/", *SCORE_FILES),
        origin="results/{recipe}/.origin",
    log:
        "results/store/logs/publish/{recipe}/scores.log",
    localrule: True
    conda:
        "../envs/voxmake.yaml"
    shell:
        "python -m voxmake.pipeline.stages join --tables {input.tables:q} --column lang --origin-file {output.origin:q} --log {log:q}"


rule task_table:
    input:
        plan.targets.list_task_table_inputs,
    output:
        "results/{result_name}/{table}.tsv",
    log:
        "results/store/logs/publish/{result_name}/{table}.log",
    wildcard_constraints:
        result_name="(?!store/).+",
        table="bleu|lid|confusions|languages",
    localrule: True
    conda:
        "../envs/voxmake.yaml"
    shell:
        "python -m voxmake.pipeline.stages task_table --table {output:q} --result-name {wildcards.result_name:q} --log {log:q}"
