"""Sources of utterances: published corpora, users' manifests, and synthetic speech."""
