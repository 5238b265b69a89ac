"""Decides in backward whether dW may go straight into `weight.grad`, past autograd."""

import torch
from torch import Tensor, nn


def _hooked(weight: Tensor) -> bool:
    """Whether a hook waits for the gradient. Those that only read `.grad`, as DDP's, still run."""
    node = torch.autograd.graph.get_gradient_edge(weight).node
    with node.register_prehook(lambda grads: None) as handle:  # the only way to see the others
        prehooks = len(handle.hooks_dict_ref() or ()) > 1
    return prehooks or bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def open_grad(weight: Tensor | None) -> Tensor | None:
    """The fp32 `weight.grad`, if all that autograd would do with dW is to add it there."""
    # That is false in `autograd.grad` and `backward(inputs=...)`, which leave some `.grad` alone.
    if weight is None or torch.compiler.is_compiling() or not torch.autograd._is_checkpoint_valid():
        return None
    if type(weight) not in (Tensor, nn.Parameter) or not (weight.is_leaf and weight.requires_grad):
        return None
    grad = weight.grad
    if type(grad) is not Tensor or grad.layout != torch.strided or grad.dtype != torch.float32:
        return None
    # Autograd makes streams wait only for the gradients that it is handed.
    aside = grad.is_cuda and torch.cuda.current_stream() != torch.cuda.default_stream()
    return (
        None if aside or grad.requires_grad or not grad.is_contiguous() or _hooked(weight) else grad
    )
