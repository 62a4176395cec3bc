import tarfile

import numpy as np
import pytest
import soundfile
from support.corpus import encode_wav, make_m4a, make_tone
from support.server import serve_files
from voxmake.audio.convert import convert_segments
from voxmake.audio.recordings import AudioError
from voxmake.audio.segment import AudioSegment
from voxmake.data.shards import read_byte_ranges, write_shard
from voxmake.pipeline.stages._split_readers import BUILTIN_DECODE_POLICY
from voxmake.utils.errors import UserError


def convert_files(directory, files):
    """Convert the files to converted0.wav, converted1.wav and so on."""
    for name, content in files.items():
        (directory / name).write_bytes(content)
    segments = [AudioSegment(f"converted{index}", directory / name) for index, name in enumerate(files)]
    return list(convert_segments(segments, 16000, directory, BUILTIN_DECODE_POLICY, threads=2))


def find_peak_hertz(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * 16000 / len(samples)


@pytest.mark.parametrize(("sample_rate", "channel_count"), [(44100, 2), (24000, 1), (8000, 1)])
def test_any_sample_rate_becomes_16_khz_mono(tmp_path, sample_rate, channel_count):
    waveform = np.tile(make_tone(2, sample_rate=sample_rate)[:, None], channel_count)
    (result,) = convert_files(tmp_path, {"a.wav": encode_wav(waveform, sample_rate)})
    samples, actual_rate = soundfile.read(tmp_path / "converted0.wav")
    assert (actual_rate, samples.ndim, result.num_samples) == (16000, 1, len(samples))
    assert len(samples) == pytest.approx(32000, abs=1)
    assert find_peak_hertz(samples) == pytest.approx(440, abs=0.5)
    assert samples[100:-100].max() == pytest.approx(0.3, abs=0.005)


def test_16_khz_audio_is_unchanged(tmp_path):
    original = encode_wav(np.arange(-32768, 32768, dtype=np.int16))
    convert_files(tmp_path, {"a.wav": original})
    assert (tmp_path / "converted0.wav").read_bytes() == original


def test_invalid_files_are_reported_without_misaligning_their_batch(tmp_path):
    files = {f"{index} -i é.m4a": make_m4a(1.0, 300 + 100 * (index % 3)) for index in range(50)}
    complete = make_m4a(1.0)
    invalid = {
        3: b"",
        9: encode_wav(make_tone(1))[:9000],
        17: b"some text",
        18: complete[: len(complete) // 2],
        44: complete[:2000] + bytes(2000) + complete[4000:],
    }
    files |= {f"{index} -i é.m4a": content for index, content in invalid.items()}
    results = convert_files(tmp_path, files)
    assert {index for index, result in enumerate(results) if isinstance(result, AudioError)} == set(invalid)
    for index in set(range(50)) - set(invalid):
        samples, _ = soundfile.read(tmp_path / f"converted{index}.wav")
        assert find_peak_hertz(samples) == pytest.approx(300 + 100 * (index % 3), abs=2)


def test_a_wav_with_a_placeholder_size_is_read_completely(tmp_path):
    content = bytearray(encode_wav(make_tone(1.01)))
    content[4:8] = content[40:44] = (0x7FFFF000).to_bytes(4, "little")
    (result,) = convert_files(tmp_path, {"a.wav": bytes(content)})
    assert result.num_samples == 16160


def test_a_playlist_opens_no_other_file_or_url(tmp_path):
    wav = encode_wav(make_tone(1))
    with serve_files({"a.wav": wav}) as server:
        hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{server.url}/a.wav\n#EXT-X-ENDLIST\n"
        files = {"a.wav": wav, "b.m4a": hls.encode(), "c.m4a": b"ffconcat version 1.0\nfile a.wav\n"}
        results = convert_files(tmp_path, files)
        assert [isinstance(result, AudioError) for result in results] == [False, True, True]
        assert not server.requests


def test_a_full_disk_is_not_reported_as_invalid_audio(tmp_path, monkeypatch):
    fake = tmp_path / "ffmpeg"
    fake.write_text("#!/bin/sh\necho 'av_interleaved_write_frame(): No space left on device' >&2\nexit 1\n")
    fake.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="No space left"):
        convert_files(tmp_path, {"a.wav": encode_wav(make_tone(1))})


def test_a_shard_is_a_standard_tar_of_lossless_flac(tmp_path):
    wavs = [tmp_path / "short.wav", tmp_path / f"{'किताब' * 12}.wav"]
    for index, path in enumerate(wavs):
        path.write_bytes(encode_wav(make_tone(0.5, 300 + index)))
    byte_ranges = write_shard(wavs, tmp_path / "audio.tar")
    with tarfile.open(tmp_path / "audio.tar") as archive:
        assert [(member.offset_data, member.size) for member in archive] == byte_ranges
        flacs = [archive.extractfile(member).read() for member in archive]
        assert list(read_byte_ranges(tmp_path, byte_ranges)) == flacs
        for path in wavs:
            samples, _ = soundfile.read(archive.extractfile(f"{path.stem}.flac"))
            assert (samples == soundfile.read(path)[0]).all()
