"""The suffixes that mark a file in a directory as audio. A file named explicitly may have any suffix."""

# For the utterances of a built-in corpus.
AUDIO_SUFFIXES = frozenset({".m4a", ".wav", ".flac", ".mp3", ".ogg", ".opus", ".sph", ".aac"})
_OTHER_AUDIO = "3gp 3gpp ac3 aif aifc aiff amr ape au caf dss g722 gsm m4b mka mp2 oga spx w64 weba wma wv"
_VIDEO = "avi flv m4v mkv mov mp4 mpeg mpg mts ogv ts webm wmv"
# For users' recordings.
MEDIA_SUFFIXES = AUDIO_SUFFIXES | {f".{suffix}" for suffix in (*_OTHER_AUDIO.split(), *_VIDEO.split())}
