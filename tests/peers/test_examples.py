"""The example, pages and docstrings that need PyTorch, Keras or Flax NNX."""

import heat_equation
import networks
import resume_from_torch
from frameworks import timm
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


def test_the_network_benchmark_shows_half_of_soap_s_gradients():
    trainers = {name: networks.TRAINERS[name] for name in ("SOAP", networks.OURS)}
    trainers["SOAP"] = trainers["SOAP"][0], [0.003]
    found = networks.compare(networks.PROBLEMS["Poisson"], trainers, [1], 2000)
    (_, (soap,)), (_, (ours,)) = found.values()
    assert soap.losses[-1] < 1e-6 and networks.gradients_to(soap.losses[-1], ours) < 1000


@pages(with_peers=True)
def test_page(page):
    timm()
    run_page(page)


@docstrings(with_peers=True)
def test_docstring_example(name):
    run_docstring(name)
