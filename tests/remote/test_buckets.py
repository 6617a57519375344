"""A run that undoes leaves a bucket as it was, and sees the bucket that a real run would. moto plays S3."""

import asyncio
import io
import multiprocessing
import random
import subprocess
import sys
import uuid

import boto3
import fsspec
import pytest
import torch
import torch.distributed as dist
from botocore.exceptions import ClientError, ParamValidationError
from moto.server import ThreadedMotoServer
from trials import assert_healthy, run, values

import ddp_notebook as dn

pytestmark = pytest.mark.slow

EARLIER = {"a": b"one", "run/best.pt": b"three weeks", "run/logs/1": b"x", "z/1": b"last"}
KEYS = [*EARLIER, "b", "run/last.pt", "run/logs/2", "run/logs/deep/3", "y/1", "with space+é"]


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


def client(endpoint, service="s3"):
    return boto3.client(service, endpoint_url=endpoint)


def new_bucket(endpoint):
    s3, name = client(endpoint), f"b{uuid.uuid4().hex}"
    s3.create_bucket(Bucket=name)
    for key, content in EARLIER.items():
        s3.put_object(Bucket=name, Key=key, Body=content)
    return name


def held(endpoint, bucket):
    s3 = client(endpoint)
    keys = [each["Key"] for each in s3.list_objects_v2(Bucket=bucket).get("Contents", ())]
    assert not s3.list_multipart_uploads(Bucket=bucket).get("Uploads")
    return {key: s3.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}


def through_boto3(endpoint, bucket, seed):
    s3, pick, seen = client(endpoint), random.Random(seed), []

    def listing():
        asked = {"Prefix": pick.choice(["", "r", "run/", "run/logs/"]), "Delimiter": pick.choice(["", "/"])}
        pages = s3.get_paginator(pick.choice(["list_objects", "list_objects_v2"])).paginate(
            Bucket=bucket, PaginationConfig={"PageSize": pick.choice([1, 2, 1000]) if not asked["Delimiter"] else 1000},
            **asked,
        )  # fmt: skip
        found = pages.build_full_result()
        return [(each["Key"], each["Size"], each["ETag"]) for each in found.get("Contents", ())], [
            each["Prefix"] for each in found.get("CommonPrefixes", ())
        ]

    for _ in range(120):
        key, other = pick.sample(KEYS, 2)
        at = {"Bucket": bucket, "Key": key}
        try:
            match pick.randrange(9):
                case 0:
                    s3.put_object(**at, Body=pick.randbytes(pick.randrange(3, 9)), Metadata={"step": key[:1]})
                case 1:
                    s3.upload_fileobj(io.BytesIO(pick.randbytes(5)), bucket, key)
                case 2:
                    s3.delete_object(**at)
                case 3:
                    s3.delete_objects(Bucket=bucket, Delete={"Objects": [{"Key": key}, {"Key": other}]})
                case 4:
                    s3.copy_object(**at, CopySource={"Bucket": bucket, "Key": other})
                case 5:
                    seen.append(s3.get_object(**at, **pick.choice([{}, {"Range": "bytes=0-1"}]))["Body"].read())
                case 6:
                    seen.append([s3.head_object(**at)[field] for field in ("ContentLength", "Metadata")])
                case _:
                    seen.append(listing())
        except ClientError as error:
            seen.append(error.response["Error"]["Code"])
    return seen


def through_s3fs(endpoint, bucket, seed, protocol="s3"):
    if protocol != "s3":  # a subclass of the user's may write in any way, so it is diverted as a file system
        fsspec.register_implementation(protocol, type("Own", (fsspec.get_filesystem_class("s3"),), {}), clobber=True)
    fs = fsspec.filesystem(protocol, endpoint_url=endpoint, use_listings_cache=False)
    pick, seen = random.Random(seed), []
    for _ in range(60):
        path, other = (f"{bucket}/{key}" for key in pick.sample(KEYS, 2))
        try:
            match pick.randrange(9):
                case 0:
                    with fs.open(path, pick.choice(["wb", "ab"])) as file:
                        file.write(pick.randbytes(4))
                case 1:
                    fs.pipe(path, pick.randbytes(6))
                case 2 if fs.exists(path):
                    fs.rm(path)
                case 3 if fs.exists(path):
                    pick.choice([fs.mv, fs.copy])(path, other)
                case 4 if fs.find(f"{bucket}/run/logs") and pick.random() < 0.5:
                    fs.rm(f"{bucket}/run/logs", recursive=True)
                case 5:
                    seen.append((fs.cat(path), fs.cat_file(path, start=0, end=2), fs.size(path)))
                case 6:
                    seen.append([fs.exists(path), fs.isfile(path)])
                case 7:
                    seen.append([name.removeprefix(bucket) for name in fs.glob(f"{bucket}/run/*.pt")])
                case 8:
                    seen.append([name.removeprefix(bucket) for name in fs.find(bucket)])
        except FileNotFoundError:
            seen.append("missing")
    return seen


def through_a_subclass(endpoint, bucket, seed):
    return through_s3fs(endpoint, bucket, seed, "own")


@pytest.mark.parametrize("program", [through_boto3, through_s3fs, through_a_subclass])
def test_random_operations_see_what_they_would_for_real_and_change_nothing(endpoint, program):
    real, ours = ([new_bucket(endpoint) for _ in range(2)] for _ in range(2))

    def job(buckets):
        return [program(endpoint, bucket, seed) for seed, bucket in enumerate(buckets)]

    assert values(run(job, ours, nprocs=1, files="undo")) == values(run(job, real, nprocs=1, files="keep"))
    assert [held(endpoint, bucket) for bucket in ours] == [EARLIER] * 2
    assert held(endpoint, real[0]) != EARLIER


READER = """
import boto3, sys
s3 = boto3.client("s3", endpoint_url=sys.argv[1])
print(s3.head_object(Bucket=sys.argv[2], Key="run/best.pt")["ContentLength"])
s3.put_object(Bucket=sys.argv[2], Key="a", Body=b"subprocess")
"""


def test_a_large_checkpoint_is_read_back_by_a_peer_a_worker_and_a_subprocess(endpoint, folder):
    bucket = new_bucket(endpoint)

    def job(rank):
        s3 = client(endpoint)
        if rank == 0:
            torch.save(torch.ones(3_000_000), "best.pt")
            s3.upload_file("best.pt", bucket, "run/best.pt")  # in parts
            (worker := multiprocessing.Process(target=lambda: s3.delete_object(Bucket=bucket, Key="z/1"))).start()
            worker.join()
            assert int(subprocess.check_output([sys.executable, "-c", READER, endpoint, bucket])) > 12_000_000
        dist.barrier()
        s3.download_fileobj(bucket, "run/best.pt", content := io.BytesIO())
        fs = fsspec.filesystem("s3", endpoint_url=endpoint)
        return torch.load(io.BytesIO(content.getvalue())).sum().item(), fs.cat(f"{bucket}/a"), fs.exists(f"{bucket}/z")

    trial = run(job, files="undo", timeout=200)
    assert_healthy(trial)
    assert values(trial) == [(3e6, b"subprocess", False)] * 2
    assert held(endpoint, bucket) == EARLIER


def test_a_file_system_that_is_awaited_is_diverted_too(endpoint):
    bucket = new_bucket(endpoint)

    async def use(kind):
        fs = kind(endpoint_url=endpoint, asynchronous=True)
        await fs._pipe_file(f"{bucket}/a", b"new")
        await fs._rm(f"{bucket}/run", recursive=True)
        return await fs._cat_file(f"{bucket}/a"), await fs._cat_file(f"{bucket}/z/1"), len(await fs._find(bucket))

    def job():
        return asyncio.run(use(type("Own", (fsspec.get_filesystem_class("s3"),), {})))

    assert values(run(job, nprocs=1, files="undo")) == [(b"new", b"last", 2)]
    assert held(endpoint, bucket) == EARLIER


def test_any_other_write_is_answered_but_not_sent_and_a_wrong_call_still_fails(endpoint):
    bucket = new_bucket(endpoint)

    def job():
        s3 = client(endpoint)
        s3.put_object_tagging(Bucket=bucket, Key="a", Tagging={"TagSet": [{"Key": "stage", "Value": "prod"}]})
        s3.create_bucket(Bucket="only-in-the-trial")
        s3.put_object(Bucket="only-in-the-trial", Key="a", Body="text")
        with pytest.raises(ParamValidationError):
            s3.put_object(Bucket=bucket, Name="a")
        queue = client(endpoint, "sqs").create_queue(QueueName="jobs")["QueueUrl"]
        return queue, s3.list_objects_v2(Bucket="only-in-the-trial")["KeyCount"]

    assert values(run(job, nprocs=1, files="undo")) == [("", 1)]
    assert client(endpoint).get_object_tagging(Bucket=bucket, Key="a")["TagSet"] == []
    assert "only-in-the-trial" not in str(client(endpoint).list_buckets())
    assert not client(endpoint, "sqs").list_queues().get("QueueUrls")


class Registers:
    def __init__(self, endpoint, bucket):
        self.endpoint, self.bucket = endpoint, bucket

    def __getstate__(self):
        s3 = client(self.endpoint)
        s3.put_object(Bucket=self.bucket, Key="run/best.pt", Body=b"junk")
        assert s3.get_object(Bucket=self.bucket, Key="run/best.pt")["Body"].read() == b"junk"
        s3.delete_object(Bucket=self.bucket, Key="a")
        return vars(self)


def test_a_hook_that_runs_in_a_check_leaves_the_bucket_as_it_was(endpoint):
    bucket = new_bucket(endpoint)
    dn.check(Registers(endpoint, bucket), transport="deepcopy").assert_ok()
    assert held(endpoint, bucket) == EARLIER
