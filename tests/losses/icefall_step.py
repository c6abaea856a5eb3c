"""One evaluation-mode step of an unmodified icefall model: icefall_step.py RECIPE real|stand-in OUT FLAGS..."""

import random
import sys

import torch

from recipe_guard.plugin import k2_shim

if __name__ == "__main__":
    recipe, library, out, *flags = sys.argv[1:]
    if library == "stand-in":
        k2_shim.install()
    sys.path.insert(0, recipe)
    import k2
    import train

    params = train.get_params()
    params.update(vars(train.get_parser().parse_args(flags)), blank_id=0, vocab_size=500)
    random.seed(0)
    torch.manual_seed(0)
    model = (train.get_model if hasattr(train, "get_model") else train.get_transducer_model)(params).eval()
    labels = k2.RaggedTensor([torch.randint(1, 500, (length,)).tolist() for length in (14, 9, 1)])
    losses = model(torch.randn(3, 240, 80), torch.tensor([240, 200, 90]), labels, lm_scale=0.25, am_scale=0.1)
    losses = torch.stack([loss for loss in losses if loss.numel()])
    losses.sum().backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    torch.save({"stand_in": k2_shim.is_installed(), "losses": losses.detach(), "gradients": gradients}, out)
