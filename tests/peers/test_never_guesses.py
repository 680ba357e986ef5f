"""An import takes the original's next steps, or refuses and says what to pass."""

import io
import re
from collections import Counter
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import torch
from frameworks import torch_class

from optax_rms.interop import from_torch

CASES, BEFORE, AFTER = 500, 4, 2
SCHEDULERS = {
    "none": lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda _: 1),
    "step": lambda o: torch.optim.lr_scheduler.StepLR(o, 2, 0.5),
    "cosine": lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 9, eta_min=1e-3),
    "to zero": lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda t: (t != BEFORE) / (1 + t)),
    "restart": lambda o: torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(o, BEFORE, 1, 1e-3),
    "one cycle": lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=12),
}


def draw(seed):
    rng = np.random.default_rng(seed)

    def one_of(*values):
        return values[rng.integers(len(values))]

    rule = one_of("RMSprop", "RMSprop", "Rprop", "RMSpropTF", "RMSpropTFLike")
    return SimpleNamespace(
        seed=seed,
        rng=rng,
        rule=rule,
        groups=one_of(1, 1, 2, 3),
        has_equal_shapes=one_of(False, True),
        special=one_of(
            None,
            None,
            "frozen",
            "left out",
            "frozen later",
            "just frozen",
            "unused",
            "late",
            "tied",
        ),
        scheduler="none" if rule == "Rprop" else one_of("none", *SCHEDULERS),
        saves_names=one_of(False, True),
        is_live=one_of(False, True),
        names=one_of("model", "pairs", "state_dict", "list", "sorted"),
        clock=one_of("updates", "updates", "epochs", "skipped"),
        has_lr_scale=one_of(False, False, True),
        reads_both_names=one_of(False, True),
    )


def build(case):
    model = torch.nn.Module()
    for index in range(5):
        shape = (2, 2) if case.has_equal_shapes else (2, index + 1)
        setattr(model, f"p{index}", torch.nn.Parameter(torch.tensor(case.rng.normal(size=shape))))
    model.p2.requires_grad_(case.special not in ("frozen", "left out"))
    if case.special == "tied":
        model.twin = model.p2
    named = [(n, p) for n, p in model.named_parameters() if (n, case.special) != ("p2", "left out")]
    # One unnamed group in another order than the model's cannot be told from an ordinary one.
    can_be_checked = case.groups > 1 or case.saves_names or case.is_live or case.names == "list"
    if can_be_checked or not (case.has_equal_shapes or case.special):
        named = [named[index] for index in case.rng.permutation(len(named))]
    groups = [
        {
            "params": [p if case.saves_names else p[1] for p in named[i :: case.groups]],
            "lr": 0.1 / (i + 1),
        }
        | ({"lr": 0.1, "lr_scale": 0.5 ** (2 - i)} if case.has_lr_scale else {})
        for i in range(case.groups)
    ]
    options = {} if case.rule == "Rprop" else {"momentum": 0.9, "eps": 0.01, "weight_decay": 0.1}
    return model, torch_class(case.rule)(groups, **options)


def train(case, model, optimizer, scheduler, counts):
    """Yields the gradients and the weights after each step."""
    for count in counts:
        if case.special == "frozen later" and count == 2:
            model.p2.requires_grad_(False)
        is_idle = count < {"unused": BEFORE, "late": 2}.get(case.special, 0)
        grads = {}
        for name, weight in model.named_parameters():
            grads[name] = case.rng.normal(size=weight.shape)
            has_none = not weight.requires_grad or (name == "p2" and is_idle)
            weight.grad = None if has_none else torch.tensor(grads[name])
        if case.special == "just frozen" and count >= BEFORE:
            model.p2.grad = None
        if case.clock != "skipped" or count not in (1, 2):  # as GradScaler skips an overflow
            optimizer.step()
        if case.clock != "epochs" or count % BEFORE == BEFORE - 1:
            scheduler.step()
        yield grads, weights_of(model)


def weights_of(model):
    return {name: weight.detach().numpy().copy() for name, weight in model.named_parameters()}


def schedule_of(seed):
    """The first group's rate after each step of the scheduler, which need not be one of updates."""
    case = draw(seed)
    _, optimizer = build(case)
    scheduler, rates = SCHEDULERS[case.scheduler](optimizer), []
    for _ in range(BEFORE + AFTER + 1):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def attempt(case):
    """The largest error in the next steps."""
    model, optimizer = build(case)
    scheduler = SCHEDULERS[case.scheduler](optimizer)
    params = list(train(case, model, optimizer, scheduler, range(BEFORE)))[-1][1]
    model.p2.requires_grad_(model.p2.requires_grad and case.special != "just frozen")
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    name_of = {weight: name for name, weight in model.named_parameters()}
    names = {
        "model": model,
        "pairs": model.named_parameters(),
        "state_dict": model.state_dict(),
        "sorted": dict(sorted(weights_of(model).items(), reverse=True)),
        "list": [name_of[weight] for group in optimizer.param_groups for weight in group["params"]],
    }[case.names]
    if not (case.is_live or case.names in ("model", "pairs")) and case.special in (
        "unused",
        "frozen later",
        "just frozen",
    ):
        names = model  # nothing else shows what the user means to train from now on
        case.names = "model"
    read = [*params, *["twin"] * (case.special == "tied" and case.reads_both_names)]
    rates = schedule_of(case.seed)
    tx, state = from_torch(
        optimizer if case.is_live else torch.load(io.BytesIO(file.getvalue())),
        lambda weights: {name: weights[name].T for name in read},
        names=names,
        learning_rate=None if case.scheduler == "none" else lambda t: rates[int(t)],
    )
    params, errors = {name: params.get(name, params["p2"]).T for name in read}, []
    for grads, weights in train(case, model, optimizer, scheduler, range(BEFORE, BEFORE + AFTER)):
        updates, state = tx.update({n: grads.get(n, grads["p2"]).T for n in read}, state, params)
        params = jax.tree.map(jnp.add, params, updates)
        errors += [np.abs(params[n].T - weights.get(n, weights["p2"])).max() for n in read]
    return max(errors)


def is_ordinary(case):
    """Whether what was passed settles the next step, so that a refusal would be a fault."""
    knows_order = case.saves_names or case.is_live or case.names == "list"
    has_order = case.names != "sorted" and (case.names, case.special) != ("state_dict", "left out")
    knows_order |= case.groups == 1 and has_order
    return (
        knows_order
        and (case.is_live or case.rule != "RMSpropTFLike")
        and case.scheduler != "one cycle"
        and (case.scheduler not in ("cosine", "restart") or case.groups == 1)
        and (case.scheduler == "none" or case.clock == "updates")
        and not (
            case.has_lr_scale
            and (case.groups == 1 or case.scheduler == "to zero")
            and case.scheduler != "none"
        )
        and case.special != "just frozen"
        and (case.special, case.names) != ("tied", "sorted")
        and (case.scheduler == "none" or case.special not in ("late", "frozen later"))
        and not (case.special == "tied" and case.reads_both_names)
        and (case.special, case.names) != ("left out", "list")
    )


def test_an_import_takes_the_next_steps_or_says_what_to_pass(x64):
    outcomes, faults = Counter(), []
    for seed in range(CASES):
        case = draw(seed)
        try:
            outcome = "right" if attempt(case) < 1e-12 else "wrong"
        except ValueError as error:
            says_what = re.search(r"Pass |passing |tie them|zero_grad", str(error))
            outcome = "refused" if says_what and not is_ordinary(case) else str(error)
        outcomes[outcome] += 1
        faults += [(seed, case, outcome)] * (outcome not in ("right", "refused"))
    print(f"{outcomes['refused']} of {CASES} imports were refused")
    assert not faults and outcomes["right"] > CASES / 4
