"""What S3 needs beyond s3fs: public buckets, and multipart work that scales and leaves no parts behind."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tensorsmith.base.extras import require
from tensorsmith.base.passes import Advance
from tensorsmith.base.units import MIB
from tensorsmith.errors import StorageError
from tensorsmith.storage.remote.objects import ObjectStore, Result
from tensorsmith.storage.waiting import in_threads

MOST_PARTS = 9000  # S3 takes 10,000
_SMALLEST_COPIED_PART = 128 * MIB  # which the store copies well within a request's timeout
_COPIES_AT_ONCE = 8


def copied_parts(size: int) -> list[range]:
    step = max(_SMALLEST_COPIED_PART, -(-size // MOST_PARTS))
    return [range(start, min(size, start + step)) for start in range(0, size, step)]


def _object(path: str) -> dict[str, str]:
    bucket, _, key = path.partition("/")
    return {"Bucket": bucket, "Key": key}


class S3(ObjectStore):
    def __init__(self, scheme: str) -> None:
        require("s3fs", "remote", "s3://")
        super().__init__(scheme)

    def _attempt(self, call: Callable[[Any], Result]) -> Result:
        try:
            return super()._attempt(call)
        except require("botocore.exceptions", "remote", "s3://").NoCredentialsError:
            self._connect(anon=True)  # a public bucket needs none
            return super()._attempt(call)

    def _cause(self, error: Exception) -> str:
        if self._options.get("anon") and isinstance(error, PermissionError):
            return "no AWS credentials were found, and it is not public. Set AWS_PROFILE, or the keys' variables"
        return super()._cause(error)

    def _call(self, action: str, key: str, method: str, **parameters: Any) -> Any:
        return self.request(action, key, lambda files: files.call_s3(method, **parameters))

    def _abort(self, key: str, upload: str) -> None:
        self._call("abort the upload of", key, "abort_multipart_upload", **_object(key), UploadId=upload)

    def _copy(self, source: str, target: str, size: int, advance: Advance) -> None:
        """s3fs's own copy has parts of one size, which pass the limit at 500 GB, and leaves them if it fails."""
        parts = copied_parts(size)
        if len(parts) <= 1:
            self._call("write", target, "copy_object", **_object(target), CopySource=_object(source))
            advance(size)
            return
        upload = self._call("write", target, "create_multipart_upload", **_object(target))["UploadId"]
        place = {**_object(target), "UploadId": upload}

        def copy_part(number: int) -> dict[str, Any]:
            part = parts[number - 1]
            origin = {"CopySource": _object(source), "CopySourceRange": f"bytes={part[0]}-{part[-1]}"}
            reply = self._call("write", target, "upload_part_copy", **place, **origin, PartNumber=number)
            advance(len(part))
            return {"PartNumber": number, "ETag": reply["CopyPartResult"]["ETag"]}

        try:
            copied = in_threads(copy_part, range(1, len(parts) + 1), _COPIES_AT_ONCE)
            self._call("write", target, "complete_multipart_upload", **place, MultipartUpload={"Parts": copied})
        except BaseException:
            with suppress(StorageError):
                self._abort(target, upload)
            raise

    def remove_folder(self, key: str) -> None:
        """With the parts of uploads that were cut off, which no listing shows but which are billed."""
        super().remove_folder(key)
        bucket, _, prefix = key.partition("/")
        with suppress(StorageError):  # listing them takes a permission of its own
            listed = self._call("list", key, "list_multipart_uploads", Bucket=bucket, Prefix=f"{prefix}/")
            for upload in listed.get("Uploads", ()):
                self._abort(f"{bucket}/{upload['Key']}", upload["UploadId"])
