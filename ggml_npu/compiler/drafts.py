"""Sizes the small chunk for speculative decoding. docs/performance.md has the estimates.

In integer arithmetic 16 tokens cost what one does, and 32 a tenth more. A draft is checked many
times in an answer, and a prompt has only one short chunk, so the small chunk shrinks to 16.
"""

from dataclasses import replace

from ggml_npu.wire.plan import Bucket
from ggml_npu.wire.schema import SMALL_CHUNK

DRAFT_CHUNK = 16


def for_drafts(bucket: Bucket) -> Bucket:
    """The large chunk takes the tokens that the small one no longer does."""
    if bucket.tokens == SMALL_CHUNK and bucket.least <= DRAFT_CHUNK:
        return replace(bucket, tokens=DRAFT_CHUNK)
    if bucket.least == SMALL_CHUNK + 1:
        return replace(bucket, least=DRAFT_CHUNK + 1)
    return bucket
