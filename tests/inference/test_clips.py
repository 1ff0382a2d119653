"""Clips in chunks and tiles: by the papers' protocol, and as a stream."""

import random
import re
import runpy
from itertools import count, islice

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from kairkit.core.errors import InputError
from kairkit.inference.clips import ChunkOptions, ClipRunner, ProtocolOptions
from kairkit.metrics.protocol import TestOptions
from kairkit.nn.limits import ClipLimits, Limits


def runner(forward, limits=None, **test):
    return ClipRunner(forward, limits or ClipLimits(), TestOptions.read(test), ChunkOptions.read(test))


def scored(forward, L, limits=None, test=None, **val):
    return runner(forward, limits, **test or {}).by_protocol(L, ProtocolOptions(**val))


def streamed(forward, L, limits=None, **test):
    return torch.stack(list(runner(forward, limits, **test).restorer(lambda chunk: chunk).restore(iter(L[0]))))[None]


def numbered(length, side=2):
    return torch.arange(length).float().view(1, -1, 1, 1, 1).expand(1, -1, 1, side, side)


def recording(seen):
    def forward(x):
        seen.append(x)
        return x

    return forward


def mean_in_time(x):
    """Reaches two frames."""
    return F.avg_pool3d(x.transpose(1, 2), (5, 1, 1), 1, (2, 0, 0)).transpose(1, 2)


def test_the_golden_tilings(reference):
    probe = runpy.run_path(str(reference / "kair/weights.py"))["probe"]
    cases = dict(np.load(reference / "kair/cases/video/tiling.npz"))
    assert len(cases) == 3
    for name, expected in cases.items():
        scale, frames, side, shared_frames, shared = map(int, re.findall(r"\d+", name))

        def shows_its_place(x, scale=scale):
            f, i, j = (torch.arange(x.shape[axis]).view(-1, *[1] * (4 - axis)) for axis in (1, 3, 4))
            y = x + x.mean() + 0.1 * f + 0.01 * i + 0.003 * j * x
            return y.repeat_interleave(scale, -2).repeat_interleave(scale, -1)

        val = {"num_frame_testing": frames, "num_frame_overlapping": shared_frames}
        val |= {"size_patch_testing": side, "size_patch_overlapping": shared}
        E = scored(shows_its_place, probe("clip", [1, 7, 1, 21, 16]), ClipLimits(window=(2, 4, 4)), **val)
        np.testing.assert_allclose(E.numpy(), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(30))
def test_any_cutting_gives_the_network_sizes_that_it_takes_and_puts_each_pixel_back(seed):
    draw = random.Random(seed)
    in_time = Limits(multiple=draw.randint(1, 2), minimum=draw.randint(1, 4))
    limits = ClipLimits(multiple=draw.choice([1, 4]), minimum=draw.choice([1, 12]), frames=in_time, window=(3, 2, 2))
    scale, L = draw.randint(1, 3), torch.rand(2, draw.randint(1, 11), 2, draw.randint(1, 20), draw.randint(1, 20))

    def enlarge(x):
        return x.repeat_interleave(scale, -2).repeat_interleave(scale, -1)

    def forward(x):
        for size, axis in ((x.shape[1], in_time), (x.shape[3], limits), (x.shape[4], limits)):
            assert size >= axis.minimum and size % axis.multiple == 0
        return enlarge(x)

    val = {"num_frame_testing": draw.choice([None, 0, 3, 5]), "num_frame_overlapping": draw.randint(0, 2)}
    val |= {"size_patch_testing": draw.choice([None, 0, 6, 9]), "size_patch_overlapping": draw.randint(0, 5)}
    val |= {flag: draw.random() < 0.3 for flag in ("pad_seq", "flip_seq")}
    test = {"tile": draw.choice([None, None, 8]), "tile_overlap": 3, "x8": draw.random() < 0.2}
    torch.testing.assert_close(scored(forward, L, limits, test, **val), enlarge(L))
    chunks = {"chunk": draw.randint(1, 5), "chunk_overlap": draw.randint(0, 4)}
    torch.testing.assert_close(streamed(forward, L, limits, **test, **chunks), enlarge(L[:1]))


@pytest.mark.parametrize(
    ("length", "val", "expected"),
    [
        (4, {}, [0, 1, 2, 3]),
        (5, {}, [0, 1, 2, 3, 4, 4, 3, 2]),
        (1, {}, [0, 0, 0, 0]),
        (3, {"num_frame_testing": 8}, [0, 1, 2]),
        (3, {"num_frame_testing": 8, "pad_seq": True, "flip_seq": True}, [0, 1, 2, 2, 2, 2, 1, 0]),
    ],
)
def test_a_whole_clip_is_mirrored_to_the_window_and_a_chunk_is_not(length, val, expected):
    scored(recording(seen := []), numbered(length, 5), ClipLimits(window=(4, 2, 5)), **val)
    assert [(x[0, :, 0, 0, 0].tolist(), x.shape[-2:]) for x in seen] == [(expected, (6, 5))]


def test_flip_seq_averages_a_frames_two_results():
    E = scored(lambda x: x + numbered(x.shape[1]) ** 2, numbered(3), flip_seq=True)
    assert E[0, :, 0, 0, 0].tolist() == [0 + 25 / 2, 1 + 17 / 2, 2 + 13 / 2]


def test_the_flags_are_read_from_val_and_then_from_train():
    protocol = ProtocolOptions.of({"train": {"pad_seq": True, "flip_seq": True}, "val": {"flip_seq": False}})
    assert (protocol.pad_seq, protocol.flip_seq, protocol.center_frame_only) == (True, False, False)


@pytest.mark.parametrize("val", [{"num_frame_testing": 2}, {"size_patch_testing": 20}])
def test_pieces_no_longer_than_their_overlap_are_refused(val):
    with pytest.raises(InputError, match=f"val.{next(iter(val))}: should be more than"):
        ProtocolOptions.of({"val": val})


@pytest.mark.parametrize("length", [1, 4, 6, 7, 23])
def test_chunks_of_a_network_with_a_reach_give_the_result_of_the_whole(length):
    L, limits, lengths = torch.rand(1, length, 3, 2, 2), ClipLimits(frames=Limits(reach=2)), []

    def forward(x):
        lengths.append(x.shape[1])
        return mean_in_time(F.pad(x, (0, 0, 0, 0, 0, 0, 0, 4)))[:, :-4]

    results = streamed(forward, L, limits, chunk=4), scored(forward, L, limits, {"chunk": 4})
    assert max(lengths) <= 8
    torch.testing.assert_close(results, (forward(L),) * 2)


def test_chunks_that_disagree_fade_into_each_other():
    levels = count()
    E = streamed(lambda x: x + next(levels), torch.zeros(1, 60, 1, 1, 1)).flatten()
    assert (E[0], E[-1]) == (0, 3)
    assert E.diff().min() >= 0 and E.diff().max() == 0.25


def test_a_stream_reads_only_a_chunk_ahead():
    read = count()
    endless = (torch.zeros(3, 2, 2) for _ in read)
    results = runner(lambda x: x, chunk=5, chunk_overlap=2).restorer(lambda chunk: chunk).restore(endless)
    assert len(list(islice(results, 100))) == 100
    assert next(read) <= 100 + 5 + 2 + 2


@pytest.mark.parametrize("length", [1, 2, 3, 6])
@pytest.mark.parametrize("taken", [2, 4])
def test_an_interpolator_gives_a_frame_between_each_two(length, taken):
    seen = []

    def forward(x):
        seen.append(x[0, :, 0, 0, 0].tolist())
        return x[:, taken // 2 - 1 : taken // 2 + 1].mean(1, keepdim=True)

    E = streamed(forward, numbered(length), ClipLimits(interpolates_from=taken))
    assert E[0, :, 0, 0, 0].tolist() == [number / 2 for number in range(2 * length - 1)]
    gaps = (range(gap + 1 - taken // 2, gap + 1 + taken // 2) for gap in range(length - 1))
    assert seen == [[min(max(number, 0), length - 1) for number in gap] for gap in gaps]


def test_other_numbers_of_frames_are_refused():
    with pytest.raises(ValueError, match="frames=Limits"):
        ClipLimits(frames=4)
    with pytest.raises(InputError, match="interpolates from 4 frames, but the test set gives 7"):
        scored(lambda x: x[:, :1], numbered(7), ClipLimits(interpolates_from=4))
    with pytest.raises(InputError, match="between no two"):
        streamed(lambda x: x[:, :1], numbered(7), ClipLimits(interpolates_from=3))
    with pytest.raises(InputError, match="should give a frame for each"):
        scored(lambda x: x[:, :1], numbered(7), Limits())
