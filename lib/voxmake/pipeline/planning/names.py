"""Names that planning and every job share. Jobs import them from here, to avoid importing the settings."""

RESULTS = "results"
STORE = f"{RESULTS}/store"
# The input that makes a job wait for the stages that make its source. `run` does not receive it.
SOURCE_INPUT = "source_producers"
# The argument with which the stage runner verifies a source. `run` does not receive it either.
PLANNED_DATA_ARGUMENT = "planned_data"
