"""pytorch-optimizer's SOAP behind optax's interface, for a loop in Python.

It runs in PyTorch, so only its count of gradients can be compared with the others' fairly.
"""

import jax
import numpy as np
import optax
import torch
from pytorch_optimizer import SOAP


def soap(schedule, **settings):
    def init(params):
        tensors = [torch.tensor(np.array(leaf)) for leaf in jax.tree.leaves(params)]
        return 0, tensors, SOAP(tensors, weight_decay=0.0, **settings)

    def update(grads, state, params):
        count, tensors, optimizer = state
        optimizer.param_groups[0]["lr"] = schedule(count)
        for tensor, grad in zip(tensors, jax.tree.leaves(grads), strict=True):
            tensor.grad = torch.tensor(np.array(grad))
        optimizer.step()
        new = jax.tree.unflatten(jax.tree.structure(params), [x.numpy() for x in tensors])
        return jax.tree.map(np.subtract, new, params), (count + 1, tensors, optimizer)

    return optax.GradientTransformation(init, update)
