"""Answers S3's calls for objects as a bucket would that had taken the trial's writes."""

import contextlib
import datetime
import hashlib
import io
import secrets
import shutil
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ddp_notebook._remote import ranges
from ddp_notebook._remote.diversion import Diversion
from ddp_notebook._remote.journal import LocalCopy


class RealCall(NamedTuple):
    operation: str
    parameters: dict[str, Any]
    into: BinaryIO | None = None  # takes the answer's body


Calls = Generator[RealCall, Any, Any]
MakeBody = Callable[[BinaryIO, int], object]
Fields = dict[str, Any]

OPERATIONS = {
    "PutObject": "_put",
    "CopyObject": "_put",
    "DeleteObject": "_delete",
    "DeleteObjects": "_delete",
    "CreateMultipartUpload": "_begin_parts",
    "UploadPart": "_put_part",
    "UploadPartCopy": "_put_part",
    "CompleteMultipartUpload": "_end_parts",
    "AbortMultipartUpload": "_end_parts",
    "GetObject": "_get",
    "HeadObject": "_get",
    "ListObjects": "_list",
    "ListObjectsV2": "_list",
    "CreateBucket": "_bucket",
    "HeadBucket": "_bucket",
}
_KEPT = ("CacheControl", "ContentDisposition", "ContentEncoding", "ContentType", "Metadata")
_FOR_EVERY_CALL = ("Bucket", "ExpectedBucketOwner", "RequestPayer")
_OURS = "ddp-notebook-"  # begins our upload ids and continuation tokens


class BucketCall:
    """Its answer is None where the call may go out as it is."""

    def __init__(self, diversion: Diversion, client: Any, body: MakeBody, operation: str, asked: Fields) -> None:
        self._diversion, self._journal, self._client, self._body = diversion, diversion.journal, client, body
        self._operation, self._asked = operation, asked
        self._common = {key: asked[key] for key in _FOR_EVERY_CALL if key in asked}
        self._root = f"s3://{asked.get('Bucket')}/"
        self._url = f"{self._root}{asked.get('Key', '')}"

    def answer(self) -> Calls:
        from botocore.validate import validate_parameters

        if self._client.meta.config.parameter_validation:  # botocore turns a CopySource into text before it looks
            shape = self._client.meta.service_model.operation_model(self._operation).input_shape
            validate_parameters(self._asked | ({"CopySource": "a/b"} if "CopySource" in self._asked else {}), shape)
        answer = getattr(self, OPERATIONS[self._operation])()
        return (yield from answer) if isinstance(answer, Generator) else answer

    def _put(self) -> Calls:
        if not (yield from self._diverts(self._asked["Key"])):
            return None
        if "IfNoneMatch" in self._asked and (yield from self._exists(self._asked["Key"])):
            raise self._error("PreconditionFailed", 412)
        facts = yield from self._receive(file := self._journal.new_file(self._url))
        facts = {key: facts[key] for key in _KEPT if key in facts}
        self._journal.put(self._url, file, ETag=(tag := _tag(file)), **facts)
        return {"ETag": tag, "CopyObjectResult": {"ETag": tag}}

    def _receive(self, file: Path) -> Calls:
        """Fills the file from the call's body or its source. Returns the fields that describe it."""
        asked = self._asked
        with file.open("wb") as target:
            if "CopySource" not in asked:
                body = asked.get("Body", b"")
                body = body.encode() if isinstance(body, str) else body
                shutil.copyfileobj(body if hasattr(body, "read") else io.BytesIO(body), target)
                return asked
            source = _source(asked["CopySource"])
            source |= {"Range": asked["CopySourceRange"]} if "CopySourceRange" in asked else {}
            if not self._journal.knows(url := f"s3://{source['Bucket']}/{source['Key']}") or "VersionId" in source:
                facts = yield RealCall("GetObject", self._common | source, target)
            else:
                facts = (copy := self._copy(url, "NoSuchKey")).facts
                with ranges.read(copy, source.get("Range"))[0] as content:
                    shutil.copyfileobj(content, target)
        return asked if asked.get("MetadataDirective") == "REPLACE" else facts

    def _delete(self) -> Calls:
        objects = self._asked["Delete"]["Objects"] if "Delete" in self._asked else [self._asked]
        is_diverted = False
        for each in objects:
            is_diverted |= yield from self._diverts(each["Key"])
        if not is_diverted:
            return None
        for each in objects:
            self._journal.remove(self._root + each["Key"])
        return {"Deleted": [{"Key": each["Key"]} for each in objects]}

    def _begin_parts(self) -> Calls:
        if not (yield from self._diverts(self._asked["Key"])):
            return None
        upload = _OURS + secrets.token_hex(8)
        self._journal.put(f"{upload}/", **{key: self._asked[key] for key in _KEPT if key in self._asked})
        return {"UploadId": upload, "Bucket": self._asked["Bucket"], "Key": self._asked["Key"]}

    def _is_a_real_upload(self) -> bool:
        """One that was begun for real is finished so."""
        if self._asked["UploadId"].startswith(_OURS):
            return False
        return self._journal.was_sent(self._url) or not self._diversion.diverts(self._url)

    def _put_part(self) -> Calls:
        if self._is_a_real_upload():
            return None
        yield from self._receive(file := self._journal.new_file("part"))
        self._journal.put(f"{self._asked['UploadId']}/{self._asked['PartNumber']}", file)
        checksums = {f"Checksum{kind}": "" for kind in filter(None, [self._asked.get("ChecksumAlgorithm")])}
        return {"ETag": (tag := _tag(file)), "CopyPartResult": {"ETag": tag}, **checksums}

    def _end_parts(self) -> Fields | None:
        if self._is_a_real_upload():
            return None
        upload, answer = self._asked["UploadId"], {}
        parts = self._journal.under(f"{upload}/")
        if self._operation == "CompleteMultipartUpload" and (begun := parts.get("")):
            with (file := self._journal.new_file(self._url)).open("wb") as whole:
                for part in self._asked.get("MultipartUpload", {}).get("Parts", ()):
                    with open(self._copy(f"{upload}/{part['PartNumber']}", "InvalidPart").path, "rb") as content:
                        shutil.copyfileobj(content, whole)
            answer = {"ETag": _tag(file), "Bucket": self._asked["Bucket"], "Key": self._asked["Key"]}
            self._journal.put(self._url, file, ETag=answer["ETag"], **begun.facts)
        for number in parts:
            self._journal.remove(f"{upload}/{number}")
        return answer

    def _get(self) -> Calls:
        missing = "404" if self._operation == "HeadObject" else "NoSuchKey"
        if not self._journal.knows(self._url) or self._asked.get("VersionId"):
            try:
                return (yield RealCall(self._operation, self._asked))
            except self._client.exceptions.NoSuchBucket:
                if not self._journal.touches(self._root):
                    raise
        copy = self._copy(self._url, missing)
        answer = {"Metadata": {}, "ContentType": "binary/octet-stream", **copy.facts, **_listed(copy)}
        answer["ContentLength"] = answer.pop("Size")
        if self._operation == "GetObject":
            content, answer["ContentLength"], span = ranges.read(copy, self._asked.get("Range"))
            answer |= {"Body": self._body(content, answer["ContentLength"]), **({"ContentRange": span} if span else {})}
        return answer

    def _bucket(self) -> Fields | None:
        if self._operation == "CreateBucket" and self._diversion.diverts(self._root):
            self._journal.put(self._root)
        return {} if self._journal.get(self._root) else None

    def _list(self) -> Calls:
        asked = self._asked
        prefix, token = asked.get("Prefix", ""), asked.get("ContinuationToken", _OURS)
        is_touched = self._journal.touches(self._root + prefix.rpartition("/")[0])
        if not is_touched or not token.startswith(_OURS):
            return None
        after = token.removeprefix(_OURS) or asked.get("StartAfter") or asked.get("Marker", "")
        most = asked.get("MaxKeys", 1000)
        found = yield from self._entries(prefix, asked.get("Delimiter", ""), after, most + 1)
        page = found[:most]
        answer: Fields = {key: asked[key] for key in ("Prefix", "Delimiter") if key in asked}
        answer |= {
            "Name": asked["Bucket"],
            "MaxKeys": most,
            "KeyCount": len(page),
            "IsTruncated": len(found) > most > 0,
        }
        if answer["IsTruncated"]:
            answer |= {"NextMarker": _name(page[-1]), "NextContinuationToken": _OURS + _name(page[-1])}
        for field, key in (("Contents", "Key"), ("CommonPrefixes", "Prefix")):
            answer |= {field: entries} if (entries := [each for each in page if key in each]) else {}
        return answer

    def _entries(self, prefix: str, delimiter: str, after: str, count: int) -> Calls:
        """The first objects and common prefixes beyond `after`."""
        ours, found = self._journal.under(self._root + prefix), dict[str, Any]()
        asked = self._common | {"Prefix": prefix} | ({"Delimiter": delimiter} if delimiter else {})
        going_on: Fields = {"StartAfter": after} if after else {}
        with contextlib.suppress(self._client.exceptions.NoSuchBucket):
            while len(found) < count:
                page = yield RealCall("ListObjectsV2", asked | going_on)
                for each in (*page.get("Contents", ()), *page.get("CommonPrefixes", ())):
                    rest = _name(each)[len(prefix) :]
                    if _name(each) <= after or ("Key" in each and rest in ours):
                        continue
                    may_be_empty = "Prefix" in each and any(key.startswith(rest) and not ours[key] for key in ours)
                    if not may_be_empty or (yield from self._entries(each["Prefix"], "", "", 1)):
                        found[_name(each)] = each
                if not page.get("IsTruncated"):
                    break
                going_on = {"ContinuationToken": page["NextContinuationToken"]}
        for rest, copy in ours.items():
            if copy and copy.path:
                head, cut, _ = rest.partition(delimiter) if delimiter else (rest, "", "")
                name = prefix + head + cut
                found[name] = {"Prefix": name} if cut else {"Key": name, **_listed(copy)}
        return [found[name] for name in sorted(found) if name > after][:count]

    def _diverts(self, key: str) -> Generator[RealCall, Any, bool]:
        replaces = self._diversion.must_look_at(self._root + key) and (yield from self._exists(key))
        return self._diversion.diverts(self._root + key, replaces=replaces)

    def _exists(self, key: str) -> Generator[RealCall, Any, bool]:
        if self._journal.knows(self._root + key):
            return self._journal.get(self._root + key) is not None
        try:
            yield RealCall("HeadObject", self._common | {"Key": key})
        except self._client.exceptions.ClientError:
            return False
        return True

    def _copy(self, url: str, missing: str) -> LocalCopy:
        if not (copy := self._journal.get(url)):
            raise self._error(missing, 404)
        return copy

    def _error(self, code: str, status: int) -> Exception:
        said = {"Error": {"Code": code, "Message": self._url}, "ResponseMetadata": {"HTTPStatusCode": status}}
        error: Exception = self._client.exceptions.from_code(code)(said, self._operation)
        return error


def _source(named: str | Fields) -> Fields:
    if isinstance(named, dict):
        return dict(named)
    path, _, version = named.partition("?versionId=")
    bucket, _, key = path.lstrip("/").partition("/")
    return {"Bucket": bucket, "Key": key} | ({"VersionId": version} if version else {})


def _name(entry: Fields) -> str:
    return str(entry.get("Key") or entry["Prefix"])


def _listed(copy: LocalCopy) -> Fields:
    changed = datetime.datetime.fromtimestamp(copy.time, datetime.timezone.utc)
    return {"Size": copy.size, "LastModified": changed, "ETag": copy.facts.get("ETag", ""), "StorageClass": "STANDARD"}


def _tag(file: Path) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    with file.open("rb") as content:
        while chunk := content.read(2**20):
            digest.update(chunk)
    return f'"{digest.hexdigest()}"'
