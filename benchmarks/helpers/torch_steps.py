"""PyTorch's steps, eager and compiled."""

import time

import jax
import numpy as np
import torch

from benchmarks.helpers.jax_steps import Step, gradients
from benchmarks.helpers.recipes import RATE

# The optimizer, and whether the gradients are clipped first.
OPTIMIZERS = {
    "Rprop": (torch.optim.Rprop, False),
    "RMSprop": (torch.optim.RMSprop, False),
    "clip_grad_norm_, RMSprop": (torch.optim.RMSprop, True),
}


def torch_step(name, shapes, is_compiled):
    device, (make, clips) = "cuda" if jax.default_backend() == "gpu" else "cpu", OPTIMIZERS[name]
    first = [torch.tensor(np.asarray(grad), device=device) for grad in gradients(shapes)]
    grads = [first, [grad.flip(list(range(grad.ndim))) for grad in first]]
    params = [torch.ones_like(grad, requires_grad=True) for grad in first]
    optimizer = make(params, lr=RATE)

    def update():
        if clips:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    if is_compiled:
        torch.compiler.reset()
        update = torch.compile(update)

    def run(numbers):
        for number in numbers:
            for param, grad in zip(params, grads[number % 2], strict=True):
                param.grad = grad
            update()
        if device == "cuda":
            torch.cuda.synchronize()

    start = time.perf_counter()
    run(range(3))  # the first makes the state, and may compile more than once
    return Step(run, time.perf_counter() - start)
