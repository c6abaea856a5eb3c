import subprocess
import sys

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from recipe_guard.common.feasibility import usual_output_frames
from recipe_guard.experiment.plan import TrainingPlan
from recipe_guard.losses import builtin
from recipe_guard.losses.ctc import ctc_loss
from recipe_guard.models.asr_model import AsrModel, ModelSettings
from recipe_guard.models.conformer import PRESETS


def make_model(size="tiny", vocab_size=12):
    torch.manual_seed(0)
    return AsrModel(ModelSettings(PRESETS[size], ("transducer", "ctc"), vocab_size)).eval()


@pytest.mark.parametrize("size", ["tiny", "mini"])
def test_an_utterance_does_not_depend_on_its_batch_or_its_padding(size):
    model = make_model(size)
    for parameter in model.parameters():  # some start at zero, which would hide a leak
        torch.nn.init.normal_(parameter, std=0.1)
    features = [torch.randn(frames, 80) for frames in (120, 9, 57, 58)]
    tokens = [[3, 4, 4, 5, 6, 7], [3], [], [8, 9]]
    lengths = torch.tensor([len(x) for x in features])
    padded = pad_sequence(features, batch_first=True, padding_value=1e4)
    together, counts = model.encoder(padded, lengths)
    for row, x in enumerate(features):
        alone = model.encoder(x[None], lengths[row : row + 1])[0][0]
        assert len(alone) == counts[row] == usual_output_frames(len(x))
        torch.testing.assert_close(together[row, : counts[row]], alone, atol=1e-5, rtol=1e-4)
    singly = [model(x[None], torch.tensor([len(x)]), [own], builtin) for x, own in zip(features, tokens, strict=True)]
    for name, loss in model(padded, lengths, tokens, builtin).items():
        torch.testing.assert_close(loss, sum(losses[name] for losses in singly), atol=0, rtol=1e-4)


def test_the_faster_forms_of_training_on_a_cpu_give_the_same_losses_and_gradients():
    model = AsrModel(ModelSettings(PRESETS["tiny"], ("transducer", "ctc"), 12, dropout=0.0))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    batch = torch.randn(2, 61, 80), torch.tensor([61, 40]), [[3, 4, 4, 5], [7]], builtin

    def outcome(training):
        losses = model.train(training)(*batch)
        return losses, torch.autograd.grad(sum(losses.values()), list(model.parameters()))

    torch.testing.assert_close(outcome(True), outcome(False), rtol=1e-3, atol=1e-4)


def test_dropout_on_a_cpu_drops_its_share_without_bias():
    block, ones = make_model().encoder.blocks[0].train(), torch.ones(7, 331, 97)
    kept = block._add(0 * ones, ones, 0.5)
    assert kept.unique().tolist() == pytest.approx([0, 0.5 / 0.9])
    assert (kept == 0).float().mean() == pytest.approx(0.1, abs=0.003)


@pytest.mark.parametrize("sharpness", [1, 30])
def test_the_ctc_loss_on_a_cpu_is_torchs(sharpness):
    torch.manual_seed(0)
    logits = (sharpness * torch.randn(5, 90, 6)).requires_grad_()
    tokens = torch.randint(1, 6, (5, 40))
    tokens[2, :3] = 4
    frames, counts = torch.tensor([90, 71, 5, 9, 1]), torch.tensor([40, 13, 3, 0, 1])
    ours = ctc_loss(logits.log_softmax(2), tokens, frames, counts, 0)
    exact = logits.double().log_softmax(2).transpose(0, 1)
    theirs = torch.nn.functional.ctc_loss(exact, tokens, frames, counts, reduction="sum").float()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each, logits) for each in (ours, theirs)), rtol=0, atol=5e-4)
    assert ctc_loss(logits.log_softmax(2), tokens, frames - torch.tensor([0, 0, 1, 0, 0]), counts, 0) == torch.inf
    assert ctc_loss(torch.nan * logits, tokens, frames, counts, 0).isnan()
    with pytest.raises(ValueError, match="outside"):
        ctc_loss(logits, tokens + 1, frames, counts, 0)


def test_the_presets_run_from_two_cores_to_about_70m_parameters():
    millions = [sum(p.numel() for p in make_model(size, 500).parameters()) / 1e6 for size in PRESETS]
    assert millions == sorted(millions)
    assert millions[0] < 2
    assert 65 < millions[-1] < 80


def test_auto_grows_the_model_and_shortens_the_run_with_the_corpus():
    on_a_gpu = [TrainingPlan(hours * 3600, "cuda").size for hours in (1, 10, 100, 960)]
    assert on_a_gpu == ["tiny", "small", "medium", "large"]
    assert [TrainingPlan(hours * 3600, "cpu").size for hours in (1, 10, 100)] == ["tiny", "mini", "small"]
    epochs = [TrainingPlan(hours * 3600, device).epochs for hours, device in ((1, "cuda"), (960, "cuda"), (960, "cpu"))]
    assert epochs[0] > epochs[1] > epochs[2]


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("recipe_guard, recipe_guard.cli", {"torch", "lhotse", "k2", "numpy"}),
        ("recipe_guard.guards.guard, recipe_guard.losses.builtin, recipe_guard.models.asr_model", {"lhotse", "k2"}),
    ],
)
def test_imports_stay_light(modules, unwanted):
    code = f"import sys, {modules}; print(*sys.modules)"
    assert not unwanted & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


@pytest.mark.slow
def test_the_layers_at_half_the_rate_export_for_every_length(tmp_path):
    import onnxruntime

    from recipe_guard.decode.trained_conformer import TrainedConformer
    from recipe_guard.deploy.export.graphs import graphs_of, write_graph

    model = make_model("mini")
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    graph = graphs_of(TrainedConformer(model, None, ("ctc",), [], 10.0), "ctc", None)["model"]
    write_graph(graph, model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for frames in (9, 61, 65):
        features, lengths = torch.randn(1, frames, 80), torch.tensor([frames])
        exported = session.run(None, {"x": features.numpy(), "x_lens": lengths.numpy()})[0]
        expected = model.ctc_log_probs(model.encoder(features, lengths)[0])
        torch.testing.assert_close(torch.from_numpy(exported), expected, atol=1e-3, rtol=1e-3)
