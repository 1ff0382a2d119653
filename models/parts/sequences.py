"""Batches of sequences that differ in length."""

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from kairkit.core.backends import to_device


def pack(padded: Tensor, lengths: Tensor) -> PackedSequence:
    """N x T x C in any order of lengths. With `lengths` on the CPU nothing waits, as torch's own sorting would."""
    lengths, order = lengths.cpu().sort(descending=True)
    order = to_device(order, padded.device)
    packed = pack_padded_sequence(padded.index_select(0, order), lengths, batch_first=True)
    return PackedSequence(packed.data, packed.batch_sizes, order)
