"""SLURM, and the launcher of a training's ranks. Importing these modules does not import torch."""
