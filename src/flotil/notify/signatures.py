"""The signature on a CloudEvent that flotil sends, and on a push webhook that it receives."""

import hmac

HEADER = "X-Signature"
KEY = "key"
"""The entry of a Secret that holds the key."""


def sign(key: bytes, body: bytes) -> str:
    return f"sha256={hmac.digest(key, body, 'sha256').hex()}"


def key_from(value: bytes) -> bytes:
    return value.rstrip(b"\r\n")  # `echo` and --from-file leave a newline.
