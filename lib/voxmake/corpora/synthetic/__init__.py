"""The demos' corpora, synthesized with eSpeak NG."""
