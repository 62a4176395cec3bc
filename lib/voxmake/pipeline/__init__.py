"""The library behind the Snakemake workflow: planning stages, running them, and querying SLURM."""
