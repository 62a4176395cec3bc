"""Manifests, shards, batches and augmentation."""
