"""Loads a trained model from any supported format: a bundle, an ESPnet model or a transformers model."""
