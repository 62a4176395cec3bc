"""Neural networks, n-grams, the bundle that stores them, and other tools' model formats."""
