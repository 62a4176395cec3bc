# This site's settings. A file given with --configfile is merged over this one.

# Each corpus's location: a URL, a directory of archives, one archive or an unpacked tree. A relative path starts from the
# working directory. A corpus that is not listed here is downloaded from its publisher.
sources:
  # kathbath: /data/kathbath
  # microsoft: /data/microsoftspeechcorpusindianlanguages.zip    # you must fetch this one yourself

# For `--profile slurm`; see docs/clusters.md. `null` takes the cluster's default.
cluster:
  account: null
  cpu_partition: null
  gpu_partition: null
  gpu_type: null

# Changes to the recipes in config/recipes, and new recipes. For example:
#   kathbath:
#     decode: {beam: 10}
#   kathbath-chars:
#     extends: kathbath
#     tokens: {type: char}
recipes: {}
