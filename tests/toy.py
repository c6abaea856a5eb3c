"""A user's own model and batches, with faults on demand. A transcript names the fault that it sets off."""

import resource
from pathlib import Path

import torch
from torch import nn

from recipe_guard import Guard, Policy

MB = 2**20


class Encoder(nn.Module):
    def __init__(self, batch_norm, dropout):
        super().__init__()
        self.subsample = nn.Conv1d(8, 8, 7, stride=3)
        self.norm = nn.BatchNorm1d(8) if batch_norm else nn.Identity()
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, lengths):
        lengths = torch.div(lengths - 4, 3, rounding_mode="floor")
        assert torch.all(lengths > 0)
        return self.dropout(self.norm(self.subsample(x.transpose(1, 2)))).transpose(1, 2), lengths


class Model(nn.Module):
    def __init__(self, batch_norm=False, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = Encoder(batch_norm, dropout)
        self.output = nn.Linear(8, 27)
        self.unused = nn.Parameter(torch.ones(3))
        self.mb_per_utterance = {"forward": 0, "backward": 0}
        self.batch_sizes = []

    def forward(self, batch):
        texts, device = batch["supervisions"]["text"], self.unused.device
        self.batch_sizes.append(len(texts))
        assert "assert" not in texts
        if "cuda" in texts:
            raise RuntimeError("CUDA error: device-side assert triggered")
        x, lengths = self.encoder(batch["inputs"].to(device), batch["supervisions"]["num_frames"])
        self._allocate("forward", texts)
        if x.requires_grad:
            x.register_hook(lambda _: self._allocate("backward", texts))
        tokens = tokenize(texts)
        log_probs = self.output(x).float().log_softmax(-1).transpose(0, 1)
        targets, counts = (torch.tensor([t for row in tokens for t in row], device=device), tuple(map(len, tokens)))
        loss = nn.functional.ctc_loss(log_probs, targets.long(), tuple(lengths.tolist()), counts, reduction="sum")
        if "nanloss" in texts:
            loss = loss * float("nan")
        if "nangrad" in texts:
            loss = loss + (self.output.bias * 0).sum().sqrt()
        return loss

    def _allocate(self, phase, texts):
        megabytes = self.mb_per_utterance[phase] * (len(texts) + 100 * ("huge" in texts))
        torch.empty(megabytes * MB, dtype=torch.uint8, device=self.unused.device)


def tokenize(texts):
    return [[ord(letter) - 96 for letter in text] for text in texts]


def make_batch(*texts, prefix="u", seed=0, frames=60):
    texts = list(texts or ["abc", "de", "fgh", "ij", "kl", "mn", "op", "qr"])
    return {
        "inputs": torch.randn(len(texts), frames, 8, generator=torch.Generator().manual_seed(seed)),
        "supervisions": {
            "sequence_idx": torch.arange(len(texts)),
            "num_frames": frames - torch.arange(len(texts)),
            "text": texts,
        },
        "cut_ids": [f"{prefix}{n}" for n in range(len(texts))],
    }


def make_guard(exp_dir, model=None, loss_fn=None, scaler=None, **policy):
    model = model or Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=0.1)
    guard = Guard(
        model,
        optimizer,
        loss_fn or model,
        exp_dir,
        heads=["ctc"],
        encoder=getattr(model, "module", model).encoder,
        tokenize=tokenize,
        vocab_size=27,
        scaler=scaler,
        policy=Policy(**{"max_rejected": 1} | policy),
    )
    return model, guard


def plain_steps(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=0.1)
    for batch in batches:
        optimizer.zero_grad(set_to_none=True)
        model(batch).backward()
        optimizer.step()
    return model.state_dict()


def cap_memory(spare_mb):
    """From here on a real allocation of more than this fails. Call it in a process that has warmed up."""
    used_kb = next(int(x.split()[1]) for x in Path("/proc/self/status").read_text().splitlines() if "VmData" in x)
    resource.setrlimit(resource.RLIMIT_DATA, (used_kb * 1024 + spare_mb * MB, resource.RLIM_INFINITY))
