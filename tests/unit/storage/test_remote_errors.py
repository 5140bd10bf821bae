"""Which errors of the real S3 and GCS clients are retried."""

import errno

import pytest
from botocore import exceptions as boto
from gcsfs.retry import validate_response
from google.auth.exceptions import RefreshError
from s3fs.errors import translate_boto_error

from harness.errors import HarnessError, InputError
from harness.storage import remote

# An object's name may hold any word, and must not decide whether a request is retried.
NAME = "bucket/tokens/NoSuchBucket"


def s3(code):
    return translate_boto_error(boto.ClientError({"Error": {"Code": code, "Message": NAME}}, "Get"))


def gcs(status, message="no"):
    try:
        validate_response(status, f'{{"error": {{"message": "{message}"}}}}', NAME)
    except Exception as error:
        return error


class Client:
    def __init__(self, error):
        self.error = error

    def cat_file(self, url, start, end):
        if url == NAME:
            raise self.error
        return b"x"


PERMANENT = [
    *map(s3, ("NoSuchBucket", "NoSuchKey", "AccessDenied", "InvalidBucketName")),
    *(boto.ParamValidationError(report=NAME), gcs(400), gcs(400, "invalid"), gcs(403), gcs(404)),
]
CREDENTIALS = [
    *(s3("ExpiredToken"), s3("InvalidToken"), boto.NoCredentialsError(), gcs(401), RefreshError())
]
TRANSIENT = [
    *map(s3, ("SlowDown", "InternalError", "ServiceUnavailable", "IncompleteBody", "Unknown")),
    *(boto.EndpointConnectionError(endpoint_url=NAME), gcs(429), gcs(502), gcs(503)),
    *(TimeoutError(), ConnectionResetError(errno.ECONNRESET, NAME)),
]


@pytest.mark.parametrize("has_answered", [False, True])
@pytest.mark.parametrize("error", PERMANENT + CREDENTIALS + TRANSIENT, ids=repr)
def test_only_errors_that_may_pass_are_retried(monkeypatch, error, has_answered):
    monkeypatch.setenv(remote.PATIENCE_VARIABLE, "0")
    store = remote.ObjectStore("s3", Client(error))
    if has_answered:
        store.read("bucket/other", 0, 1)
    with pytest.raises(HarnessError, match=NAME) as raised:
        store.read(NAME, 0, 1)
    is_permanent = error in PERMANENT or (error in CREDENTIALS and not has_answered)
    assert isinstance(raised.value, InputError) == is_permanent
