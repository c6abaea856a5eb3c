import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from recipe_guard.common.errors import UsageError
from recipe_guard.common.feasibility import usual_output_frames
from recipe_guard.decode.streaming import encode_in_chunks
from recipe_guard.models.causal import CausalConformer, StreamingConformer
from recipe_guard.models.conformer import Size


@pytest.fixture
def encoder():
    torch.manual_seed(0)
    encoder = CausalConformer(Size(16, 2, 2, 32, 15, 4, 16), 80, dropout=0.0).eval()
    for parameter in encoder.parameters():  # some start at zero, which would hide a leak
        torch.nn.init.normal_(parameter, std=0.3)
    return encoder


@pytest.mark.parametrize("sizes", [(None, None), (8, 12), (32, 8)])
@torch.no_grad()
def test_chunk_by_chunk_gives_what_all_chunks_at_once_give(encoder, sizes):
    streaming, lengths = StreamingConformer(encoder, *sizes), torch.tensor([400, 9, 69, 70])
    padded = pad_sequence([torch.randn(length, 80) for length in lengths], batch_first=True, padding_value=1e4)
    (whole, counts), (streamed, with_tails) = encoder(padded, lengths), encode_in_chunks(streaming, padded, lengths)
    assert counts.tolist() == list(map(usual_output_frames, lengths.tolist()))
    assert (with_tails >= counts + 7).all()
    for row, count in enumerate(counts):
        torch.testing.assert_close(streamed[row, :count], whole[row, :count], atol=1e-4, rtol=0)


def test_training_draws_its_chunks_and_never_looks_beyond_the_longest(encoder):
    features, last_seen = torch.randn(1, 200, 80, requires_grad=True), set()
    for _ in range(12):
        first_frame = encoder.train()(features, torch.tensor([200]))[0][0, 0, 0]
        last_seen.add(int(torch.autograd.grad(first_frame, features)[0][0].any(1).nonzero().max()))
    assert last_seen == {4 * chunk + 4 for chunk in (4, 8, 16)}


def test_sizes_are_whole_frames(encoder):
    with pytest.raises(UsageError, match="--chunk-size is 15, and this model needs a multiple of 2"):
        StreamingConformer(encoder, 15, None)
