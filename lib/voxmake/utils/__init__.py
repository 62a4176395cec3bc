"""Files, locks, tables, archives, downloads, devices, errors and logging. Nothing is specific to speech."""
