import os
from hashlib import sha256

import pytest
from google_crc32c import value as crc32c
from msgspec import json, msgpack

from ppmq.backup import file
from ppmq.backup.file import BackupError
from ppmq.storage.chunks import walk

PAGES = [[(b"a", b"1"), (b"b", b"")], [], [(b"d", b"\xff\0")], [(b"e", b"5")]]


@pytest.fixture
def path(tmp_path):
    file.write(tmp_path / "copy", map(msgpack.encode, PAGES))
    return tmp_path / "copy"


def refusal(path, content):
    path.write_bytes(content)
    with pytest.raises(BackupError) as caught, file.read(path):
        pass
    return str(caught.value)


def blocks(content):
    """As the manual describes them."""
    at = len(b"ppmq backup\n")
    while length := int.from_bytes(content[at : at + 4]):
        body = content[at + 8 : at + 8 + length]
        assert crc32c(content[at : at + 4]) == int.from_bytes(content[at + 4 : at + 8])
        assert crc32c(body) == int.from_bytes(content[at + 8 + length : at + 12 + length])
        yield at, body
        at += 12 + length


def test_the_file_is_private_and_has_the_documented_format(path):
    content = path.read_bytes()
    header, *pages = (body for _, body in blocks(content))
    assert json.decode(header)["version"] == 1
    assert [msgpack.decode(page, type=list[tuple[bytes, bytes]]) for page in pages] == PAGES
    assert content[-32:] == sha256(content[:-32]).digest()
    assert path.stat().st_mode & 0o777 == 0o600


def test_it_reads_like_a_store(path):
    with file.read(path) as backup:
        assert [backup.get(key) for key in (b"0", b"b", b"c", b"e")] == [None, b"", None, b"5"]
        assert [key for key, _ in walk(backup, b"b", b"e")] == [b"b", b"d"]


def test_any_changed_bit_and_any_other_length_is_refused(path):
    content = path.read_bytes()
    for at in range(len(content)):
        assert refusal(path, content[:at])
        assert refusal(path, content[:at] + bytes([content[at] ^ 0x40]) + content[at + 1 :])
    assert "goes on after its end" in refusal(path, content + b"\0")


def test_a_missing_block_is_noticed(path):
    content = path.read_bytes()
    starts = [at for at, _ in blocks(content)]
    assert "SHA-256" in refusal(path, content[: starts[3]] + content[starts[4] :])


def test_keys_out_of_order_are_refused(path):
    file.write(path, map(msgpack.encode, reversed(PAGES)))
    assert "out of order" in refusal(path, path.read_bytes())


def test_a_newer_format_is_refused(path, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(file, "VERSION", 2)
        file.write(path, [])
    assert "run a newer ppmq" in refusal(path, path.read_bytes())


def test_a_backup_that_breaks_off_leaves_the_earlier_file_and_nothing_else(path):
    def pages():
        yield msgpack.encode(PAGES[0])
        raise KeyboardInterrupt

    before = path.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        file.write(path, pages())
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


def test_only_a_regular_file_is_replaced_or_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(BackupError, match="not a regular file"):
        file.write(tmp_path / "pipe", [])
    with pytest.raises(BackupError, match="not a regular file"), file.read(tmp_path / "pipe"):
        pass
    with pytest.raises(BackupError, match="No such file"):
        file.write(tmp_path / "nowhere" / "copy", [])
