"""The order of samples."""

from kairkit.stream.sampler import Stream


def test_each_epoch_shows_each_sample_once_in_a_new_order():
    stream = Stream(size=7, batch_size=4, seed=3)
    indices = [stream.index(k) for step in range(1, 8) for rank in (0, 1) for k in stream.samples(step, rank, 2)]
    epochs = [tuple(indices[start : start + 7]) for start in range(0, 28, 7)]
    assert all(sorted(epoch) == list(range(7)) for epoch in epochs) and len(set(epochs)) == 4
    assert [Stream(3, 2, 0, shuffle=False).index(k) for k in range(5)] == [0, 1, 2, 0, 1]
