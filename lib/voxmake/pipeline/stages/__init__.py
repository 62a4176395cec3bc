"""One module for each rule. `python -m voxmake.pipeline.stages NAME` runs one."""
