"""Uploads in parts, against a server with Cloudflare R2's rules. interop/ has a real one."""

import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftcache.core import multipart
from draftcache.core.multipart import MultipartUpload


class StrictServer:
    def __init__(self, on_part=lambda number: None):
        self.calls, self.parts, self.stored, self._on_part = [], {}, None, on_part

    def split_path(self, path):
        return *path.split("/", 1), None

    def call_s3(self, method, Body=b"", PartNumber=None, MultipartUpload=None, **_):
        self.calls.append(method)
        if method == "put_object":
            self.stored = bytes(Body)
        elif method == "upload_part":
            self._on_part(PartNumber)
            self.parts[PartNumber, f"tag {PartNumber}"] = bytes(Body)
        elif method == "complete_multipart_upload":
            named = [(each["PartNumber"], each["ETag"]) for each in MultipartUpload["Parts"]]
            assert named == sorted(self.parts)
            *whole, last = (self.parts[name] for name in named)
            assert {len(part) for part in whole} == {multipart.PART_BYTES}
            assert 0 < len(last) <= multipart.PART_BYTES
            self.stored = b"".join([*whole, last])
        return {"UploadId": "1", "ETag": f"tag {PartNumber}"}


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(multipart, "PART_BYTES", 4)


def upload(server, pieces):
    file = MultipartUpload(server, "bucket/a/file")
    for piece in pieces:
        file.write(piece)
    file.close()
    file.commit()
    return file


@given(st.lists(st.binary(max_size=30), max_size=8))
def test_parts_are_of_one_size_however_the_file_was_written(pieces):
    server, whole = StrictServer(), b"".join(pieces)
    assert upload(server, pieces).tell() == len(whole)
    assert server.stored == whole
    assert (server.calls == ["put_object"]) == (len(whole) <= 4)


def test_parts_are_sent_side_by_side():
    together = threading.Barrier(8)
    server = StrictServer(lambda number: number <= 8 and together.wait(60))
    upload(server, [bytes(range(80))])
    assert server.stored == bytes(range(80))


def test_a_part_that_fails_leaves_no_file_and_no_parts():
    def lose_the_second(number):
        if number == 2:
            raise ConnectionError

    file = MultipartUpload(server := StrictServer(lose_the_second), "bucket/file")
    file.write(bytes(15))
    with pytest.raises(ConnectionError):
        file.commit()
    file.discard()
    assert (server.stored, server.calls[-1]) == (None, "abort_multipart_upload")
