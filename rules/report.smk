rule report_experiment:
    """Render an experiment's scores, training curves and errors."""
    input:
        table="results/{recipe}/{lang}/wer.tsv",
        provenance=plan.targets.list_provenance_files,
    output:
        report("results/{recipe}/{lang}/report.html", category="{recipe}", subcategory="{lang}"),
    log:
        "results/store/logs/publish/{recipe}/{lang}/report.log",
    localrule: True
    conda:
        "../envs/voxmake.yaml"
    shell:
        "python -m voxmake.pipeline.stages report --page {output:q} --languages --log {log:q}"


rule report_recipe:
    """Compare a recipe's languages."""
    input:
        table="results/{recipe}/wer.tsv",
        pages=plan.targets.list_language_reports,
        provenance=plan.targets.list_provenance_files,
    output:
        report("results/{recipe}/report.html", category="{recipe}"),
    log:
        "results/store/logs/publish/{recipe}/report.log",
    localrule: True
    conda:
        "../envs/voxmake.yaml"
    shell:
        "python -m voxmake.pipeline.stages report --page {output:q} --languages {input.pages:q} --log {log:q}"
