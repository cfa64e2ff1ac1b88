"""MiniLM at every length that it takes."""

from minilm import least_cosine


def test_three_buckets_serve_every_length_with_no_compile_after_the_start():
    cosine = least_cosine([16, 48, 128], range(1, 129))
    print(f"least cosine of a token: {cosine:.5f}")
    assert cosine >= 0.999
