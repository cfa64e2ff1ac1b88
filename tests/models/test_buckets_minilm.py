"""MiniLM at the edges of its buckets. tests/slow has every length."""

from minilm import least_cosine


def test_each_buckets_edges_agree_with_unpadded_runs(warm):
    assert least_cosine([4, 8, 16], [1, 4, 5, 8, 9, 15, 16]) >= 0.999
