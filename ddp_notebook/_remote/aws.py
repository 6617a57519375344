"""Meets boto3, botocore and aiobotocore in the one method through which every client makes every call."""

import io
import shutil
from collections.abc import AsyncIterator, Callable
from typing import Any, BinaryIO

from ddp_notebook._internals import names, patching
from ddp_notebook._remote import s3
from ddp_notebook._remote.diversion import Diversion, guarded, only_reads

# They fetch credentials or compute an answer.
_HARMLESS = (
    *("AssumeRole", "CreateSession", "CreateToken", "Decrypt", "Encrypt", "GenerateDataKey", "TransactGetItems"),
    *("Converse", "InvokeEndpoint", "InvokeModel", "SelectObjectContent"),
)
_BLANKS = {"string": "", "blob": b"", "boolean": False, "integer": 0, "long": 0, "float": 0.0, "double": 0.0}
_CHUNK = 2**20


def install(diversion: Diversion) -> None:
    def call(original: Callable[..., Any], client: Any, operation: str, parameters: dict[str, Any]) -> Any:
        from botocore.response import StreamingBody

        calls = _answer(diversion, client, operation, parameters, StreamingBody)
        step = _advance(calls, None)
        while isinstance(step, s3.RealCall):
            try:
                with guarded():
                    answer = original(client, step.operation, step.parameters)
                if step.into:
                    shutil.copyfileobj(answer["Body"], step.into)
            except client.exceptions.ClientError as error:
                answer = error
            step = _advance(calls, answer)
        return step

    async def call_async(original: Callable[..., Any], client: Any, operation: str, parameters: dict[str, Any]) -> Any:
        calls = _answer(diversion, client, operation, parameters, lambda file, size: _AsyncBody(file))
        step = _advance(calls, None)
        while isinstance(step, s3.RealCall):
            try:
                with guarded():
                    answer = await original(client, step.operation, step.parameters)
                while step.into and (chunk := await answer["Body"].read(_CHUNK)):
                    step.into.write(chunk)
            except client.exceptions.ClientError as error:
                answer = error
            step = _advance(calls, answer)
        return step

    def uses_crt(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        """On large instances boto3 would upload through native code, past botocore."""
        return diversion.policy.undoes == "never" and original(*args, **kwargs)

    patching.wrap(names.AWS_CALL, call)
    patching.wrap(names.AWS_ASYNC_CALL, call_async)
    patching.wrap(names.AWS_USES_CRT, uses_crt)


def _advance(calls: s3.Calls, answer: Any) -> Any:
    try:
        return calls.throw(answer) if isinstance(answer, Exception) else calls.send(answer)
    except StopIteration as end:
        return end.value


def _answer(
    diversion: Diversion, client: Any, operation: str, parameters: dict[str, Any], body: s3.MakeBody
) -> s3.Calls:
    """Yields the real calls that it needs, so that it serves clients that block and clients that await."""
    service, answer = client.meta.service_model, None
    is_write = not only_reads(operation) and not operation.startswith(_HARMLESS)
    if service.service_name == "s3" and diversion.policy.undoes != "never" and operation in s3.OPERATIONS:
        answer = yield from s3.BucketCall(diversion, client, body, operation, parameters).answer()
    elif is_write and diversion.diverts(f"{operation} of AWS {service.service_name}"):
        answer = _blank(service.operation_model(operation).output_shape)
    if answer is None:
        return (yield s3.RealCall(operation, parameters))
    return {"ResponseMetadata": {"HTTPStatusCode": 200, "HTTPHeaders": {}, "RetryAttempts": 0}, **answer}


def _blank(shape: Any, depth: int = 3) -> Any:
    """An answer with every field, so that the program finds the one that it reads."""
    if shape is None or shape.type_name == "map" or not depth:
        return {}
    if shape.type_name == "structure":
        return {name: _blank(member, depth - 1) for name, member in shape.members.items()}
    if shape.serialization.get("streaming"):
        return io.BytesIO()
    return [] if shape.type_name == "list" else _BLANKS.get(shape.type_name)


class _AsyncBody:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.close = file, file.close

    async def read(self, amt: int | None = None) -> bytes:
        return self._file.read(-1 if amt is None else amt)

    async def iter_chunks(self, chunk_size: int = _CHUNK) -> AsyncIterator[bytes]:
        while chunk := await self.read(chunk_size):
            yield chunk

    __aiter__ = iter_chunks

    async def aclose(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> "_AsyncBody":
        return self

    __aexit__ = aclose
