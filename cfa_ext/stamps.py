"""Notices when a module's weights change, for the caches of what is derived from them."""

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook


@register_optimizer_step_post_hook
def _mark_changed(optimiser: torch.optim.Optimizer, *_: object) -> None:
    """Fused optimisers change weights without raising their version, which the stamp relies on."""
    stepped = (p for group in optimiser.param_groups for p in group["params"] if p.grad is not None)
    torch.autograd.graph.increment_version([p for p in stepped if getattr(p, "cfa_stamped", False)])


def weights_stamp(module: nn.Module) -> object:
    """Changes when the module's weights may have, so that what is derived from them is redone."""
    tensors = *module.parameters(), *module.buffers()
    for tensor in tensors:
        vars(tensor)["cfa_stamped"] = True
    return [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors]
