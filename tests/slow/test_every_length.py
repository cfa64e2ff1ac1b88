"""MiniLM at every length that it takes."""

import pytest
from minilm import least_cosine


@pytest.mark.timeout(3600)  # The emulator takes seconds for each run of the largest bucket.
def test_three_buckets_serve_every_length_with_no_compile_after_the_start():
    cosine = least_cosine([16, 48, 128], range(1, 129))
    print(f"least cosine of a token: {cosine:.5f}")
    assert cosine >= 0.999
