"""The example, pages and docstrings that need PyTorch, Keras or Flax NNX."""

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


@pages(with_peers=True)
def test_page(page):
    timm()
    run_page(page)


@docstrings(with_peers=True)
def test_docstring_example(name):
    run_docstring(name)
