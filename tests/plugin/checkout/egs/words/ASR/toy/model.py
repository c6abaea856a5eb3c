import k2
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, params):
        super().__init__()
        width, self.mb_per_utterance = params.width, 0
        self.subsample, self.norm = nn.Conv1d(80, width, 9, stride=4), nn.BatchNorm1d(80)
        self.context, self.dropout = nn.Conv1d(width, width, 5, padding=2), nn.Dropout(0.1)
        self.embedding = nn.Embedding(params.vocab_size, width)
        self.simple_am_proj, self.simple_lm_proj, self.joiner, self.ctc_output = (
            nn.Linear(width, params.vocab_size) for _ in range(4)
        )
        self.calls = 0  # like Zipformer, it changes with use, in a way that no state_dict shows

    def forward_encoder(self, x, x_lens):
        torch.empty(len(x) * self.mb_per_utterance * 2**20, dtype=torch.uint8, device=x.device)
        self.calls += 1
        x_lens = torch.div(x_lens - 5, 4, rounding_mode="floor")
        assert torch.all(x_lens > 0)
        x = self.context(self.subsample(self.norm(x.transpose(1, 2))).relu()).transpose(1, 2)
        return self.dropout(x) * (1 + 1e-3 * (self.calls % 3)), x_lens

    def forward(self, x, x_lens, y, use_ctc):
        assert x.size(0) == x_lens.size(0) == y.dim0
        encoded, lengths = self.forward_encoder(x, x_lens)
        symbols = y.pad(mode="constant", padding_value=0).long()
        counts = y.shape.row_splits(1).diff()
        predicted = self.embedding(nn.functional.pad(symbols, (1, 0)))
        boundary = torch.stack([0 * counts, 0 * counts, counts, lengths], dim=1).long()
        lm, am = self.simple_lm_proj(predicted).float(), self.simple_am_proj(encoded).float()
        loss, occupancy = k2.rnnt_loss_smoothed(
            lm, am, symbols, 0, boundary=boundary, reduction="sum", return_grad=True
        )
        ranges = k2.get_rnnt_prune_ranges(*occupancy, boundary, s_range=3)
        logits = self.joiner(torch.add(*k2.do_rnnt_pruning(encoded, predicted, ranges)).tanh()).float()
        loss = loss + k2.rnnt_loss_pruned(logits, symbols, ranges, 0, boundary, reduction="sum")
        if use_ctc:
            log_probs = self.ctc_output(encoded).float().log_softmax(-1).transpose(0, 1)
            loss = loss + nn.functional.ctc_loss(log_probs, symbols, lengths.long(), counts.long(), reduction="sum")
        return loss
