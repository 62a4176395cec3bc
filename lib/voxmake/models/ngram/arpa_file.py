"""Opens an ARPA file, and rejects the other formats that language model toolkits write."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

from voxmake.utils.errors import UserError

SIGNATURE_BYTES = 64
OPEN_BY_SIGNATURE: dict[bytes, Callable[[Path], BufferedIOBase]] = {
    b"\x1f\x8b": gzip.GzipFile,
    b"BZh": bz2.BZ2File,
    b"\xfd7zXZ": lzma.LZMAFile,
}
_IRSTLM_HINT = "Convert it with `compile-lm --text=yes`."
# A pattern for the first bytes, the name of the format, and how to get an ARPA file.
OTHER_FORMATS = (
    (rb"mmap lm ", "KenLM's binary format", "Use the ARPA file that `build_binary` read."),
    (rb"SRILM_BINARY_NGRAM", "SRILM's binary format", "Convert it with `ngram -write-lm`."),
    (rb"Q?blmt", "IRSTLM's binary format", _IRSTLM_HINT),
    # These two resemble ARPA, but their numbers have other meanings.
    (rb"\s*iARPA\s", "IRSTLM's intermediate format, iARPA", _IRSTLM_HINT),
    (rb"\s*qARPA\s", "IRSTLM's quantized format, qARPA", "Use the ARPA file that `quantize-lm` read."),
    (
        rb"Trie Language Model|(?s:....)Darpa Trigram LM",
        "CMU Sphinx's binary format",
        "Convert it with `sphinx_lm_convert -ofmt arpa`.",
    ),
    (rb"\xff\xfe|\xfe\xff", "UTF-16", "Save it as UTF-8."),
)


@contextmanager
def open_arpa(path: Path) -> Iterator[BufferedIOBase]:
    """Yield the decompressed content of `path`, whatever its suffix. A read error becomes a UserError."""
    try:
        with path.open("rb") as raw_file:
            raw_start = raw_file.read(SIGNATURE_BYTES)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    decompressors = [
        open_file for signature, open_file in OPEN_BY_SIGNATURE.items() if raw_start.startswith(signature)
    ]
    try:
        with decompressors[0](path) if decompressors else path.open("rb") as file:
            start = file.read(SIGNATURE_BYTES)
            for pattern, format_name, hint in OTHER_FORMATS:
                if re.match(pattern, start):
                    raise UserError(f"{path} is in {format_name}, which voxmake does not read. {hint}")
            file.seek(0)
            yield file
    except (EOFError, OSError, zlib.error, lzma.LZMAError):
        raise UserError(f"{path} is corrupt or truncated. Copy it again.") from None
