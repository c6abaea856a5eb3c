import re

import pytest
from builders import blamed
from commands import ROOT
from torch.optim import SGD
from toy import Model, make_batch, tokenize

from recipe_guard.cli import cli

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("egs/*/ASR/*.md")]
ICEFALL_FLAGS = {"--concatenate-cuts", "--drop-last", "--ref-duration", "--use-ctc"}
ICEFALL_FLAGS |= {"--average-period", "--init-modules", "--lr-batches", "--start-batch", "--start-epoch", "--use-mux"}
SHERPA_ONNX_FLAGS = {"--decoder", "--encoder", "--joiner", "--port", "--server-ip", "--server-port", "--tokens"}
SHERPA_ONNX_FLAGS |= {"--zipformer2-ctc-model"}


def test_the_guard_example_runs(tmp_path, monkeypatch, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guards.md").read_text(), re.DOTALL)
    model, loaders = Model(), {"train_loader": [make_batch("ab", "nanloss")], "dev_loader": [make_batch(prefix="dev")]}
    monkeypatch.chdir(tmp_path)
    exec(example, {"model": model, "optimizer": SGD(model.parameters(), 0.01), "tokenize": tokenize, **loaders})
    assert "Trained on 1 utterance " in capsys.readouterr().out
    assert blamed(tmp_path / "exp") == {"u1": "non_finite_loss"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_flags_and_links_exist(page):
    scripts = "".join((ROOT / name).read_text() for name in ("run.sh", "prepare.sh", "local/setup.sh", "tests/run.sh"))
    flags = {flag for command in cli.commands.values() for option in command.params for flag in option.opts}
    flags |= {f"--{name.replace('_', '-')}" for name in re.findall(r"(?m)(?:^|--)([a-z][\w-]*)[=) ]", scripts)}
    text = page.read_text()
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", text)) <= flags | ICEFALL_FLAGS | SHERPA_ONNX_FLAGS | {
        "--name"
    }
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / (target or page.name)
        assert linked.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.+)", linked.read_text())
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
