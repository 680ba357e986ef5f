"""The example, pages and docstrings that need PyTorch, Keras or Flax NNX."""

import burgers_equation
import heat_equation
import resume_from_torch
import torch
from frameworks import timm
from helpers.soap import soap
from pytorch_optimizer import SOAP
from support import assert_close, scan, stream
from test_docs import docstrings, pages, run_docstring, run_page


def test_a_cnn_resumes_exactly_where_naive_ports_do_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = resume_from_torch.run()
    gaps = {name: abs(losses - results["PyTorch"]).max() for name, losses in results.items()}
    assert gaps["There and back"] < 1e-9
    assert gaps["optax, momentum copied"] > 10 and gaps["optax, momentum rescaled"] > 0.001
    resume_from_torch.show(results)
    assert (tmp_path / "out/resume_from_torch.png").exists()


def test_the_heat_equation_is_solved_more_closely_than_by_any_peer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    heat_equation.show(results := heat_equation.run())
    ours, *peers = (errors.max() for _, errors in results.values())
    assert ours < 1e-4 and ours < min(peers) and (tmp_path / "out/heat_equation.png").exists()
    ours, *peers = (history[:, 1].min() for history, _ in results.values())
    assert 20 * ours < min(peers)


def test_burgers_equation_is_solved_more_closely_than_by_any_peer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    burgers_equation.show(results := burgers_equation.run(steps=2000))
    ours, *peers = (history[-1, 2] for history, _ in results.values())
    assert ours < 0.05 and ours < min(peers) and (tmp_path / "out/burgers_equation.png").exists()


def test_the_benchmarks_soap_steps_as_pytorch_optimizer_s_does(x64):
    """With these shapes no first covariance repeats an eigenvalue, so the bases are unique."""
    grads = stream([(4, 4), (2,), (2, 3, 2)], 30, "d")
    updates, _ = scan(soap(0.1, 0.9, 0.95), [0 * g[0] for g in grads], grads)
    tensors = [torch.zeros(g.shape[1:], dtype=torch.float64) for g in grads]
    settings = {"weight_decay": 0.0, "precondition_frequency": 2, "precondition_1d": True}
    theirs = SOAP(tensors, 0.1, (0.9, 0.95), eps=1e-12, **settings)
    for step in range(30):
        for tensor, g in zip(tensors, grads, strict=True):
            tensor.grad = torch.tensor(g[step])
        theirs.step()
    assert_close([u.sum(0) for u in updates], [x.numpy() for x in tensors], rtol=1e-4, atol=1e-5)


@pages(with_peers=True)
def test_page(page):
    timm()
    run_page(page, with_peers=True)


@docstrings(with_peers=True)
def test_docstring_example(name):
    run_docstring(name)
