cores: all
# A stored result's path covers its settings and inputs, so an edited rule is no reason to run it again.
rerun-triggers: mtime
# Outputs are written atomically, and training resumes, so an interrupted job can simply run again.
rerun-incomplete: true
# The default scheduler starts a solver for each decision, which takes longer than many of the jobs.
scheduler: greedy
