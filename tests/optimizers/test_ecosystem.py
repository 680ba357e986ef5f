"""Flax, Equinox and Orbax, the real ones."""

from functools import partial
from itertools import permutations

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, serialization
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import LAYOUTS, SPECS, mesh_of, sample, shard, step, train
from support import (
    STORAGES,
    assert_is_a_refusal,
    each,
    noise,
    quick,
    scan,
    slow,
    tree,
    versioned,
)

import optax_rms
from optax_rms import rmsprop, rprop

pytestmark = versioned

MATRICES = {
    "kronecker": optax_rms.kronecker_rprop(retreat=True),
    "kronecker-rms": optax_rms.kronecker_rmsprop(0.003),
}
X = noise(32, 4)
Y = X @ noise(4, 4, seed=1)


def error(predict):
    return jnp.mean((predict(X) - Y) ** 2)


def assert_learns(step):
    """`step` trains once and returns the loss."""
    losses = [step() for _ in range(60)]
    assert losses[-1] < 0.2 * losses[0]


def kernel_buffers(state):
    return [leaf for leaf in jax.tree.leaves(state) if leaf.shape == (4, 4)]


@pytest.fixture
def nnx():
    """Flax 0.12.12's NNX does not import on JAX 0.12.2."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@each(LAYOUTS | MATRICES)
@slow
def test_flax_nnx(make, nnx):
    mesh = mesh_of(AxisType.Auto)
    with jax.set_mesh(mesh):
        init = nnx.with_partitioning(nnx.initializers.lecun_normal(), ("x", "y"))
        model = nnx.Linear(4, 4, kernel_init=init, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, make, wrt=nnx.Param)
        specs = {leaf.sharding.spec for leaf in kernel_buffers(nnx.state(optimizer))}
        assert specs == {P("x", "y")}

        @nnx.jit
        def train_step(model, optimizer):
            loss, grads = nnx.value_and_grad(error)(model)
            optimizer.update(model, grads, value=loss)
            return loss

        assert_learns(lambda: float(train_step(model, optimizer)))


def test_flax_nnx_state_can_be_read_and_converted(nnx):
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    old, new = (
        nnx.Optimizer(model, rprop(0.25, storage=s), wrt=nnx.Param) for s in ("full", "16bit")
    )
    for _ in range(2):
        old.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    new.opt_state = optax_rms.interop.convert_state(old.opt_state, new.opt_state)
    new.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    sizes = optax_rms.step_sizes(new.opt_state)["bias"]
    assert isinstance(sizes, jax.Array) and sizes == pytest.approx(0.36, rel=0.003)
    new.opt_state = optax_rms.write_state(new.opt_state, **optax_rms.read_state(old.opt_state))
    new.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    assert optax_rms.step_sizes(new.opt_state)["bias"] == pytest.approx(0.36, rel=0.003)


@each(LAYOUTS | MATRICES)
@quick("rprop")
def test_flax_linen_with_partitioning(make):
    mesh = mesh_of(AxisType.Auto)
    init = linen.with_partitioning(linen.initializers.lecun_normal(), ("x", "y"))
    model = linen.Dense(4, kernel_init=init)

    def create():
        params = model.init(jax.random.key(0), X)
        return TrainState.create(apply_fn=model.apply, params=params, tx=make)

    shardings = linen.get_sharding(jax.eval_shape(create), mesh)
    state = jax.jit(create, out_shardings=shardings)()
    assert {leaf.sharding.spec for leaf in kernel_buffers(state.opt_state)} == {P("x", "y")}

    @jax.jit
    def advance(state):
        loss, grads = jax.value_and_grad(lambda p: error(partial(model.apply, p)))(state.params)
        updates, opt_state = state.tx.update(grads, state.opt_state, state.params, value=loss)
        params = optax.apply_updates(state.params, updates)
        return state.replace(params=params, opt_state=opt_state), loss

    def train_step():
        nonlocal state
        state, loss = advance(state)
        return float(loss)

    assert_learns(train_step)
    restored = serialization.from_bytes(create(), serialization.to_bytes(state))
    chex.assert_trees_all_equal(restored.opt_state, state.opt_state)


@each(LAYOUTS | MATRICES | {"matrix": optax_rms.matrix_rprop(0.1, retreat=True)})
@quick("rmsprop-8bit")
def test_equinox(make, tmp_path):
    model = eqx.nn.MLP(4, 4, 16, 1, key=jax.random.key(0))
    fresh = state = make.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def advance(model, state):
        loss, grads = eqx.filter_value_and_grad(lambda m: error(jax.vmap(m)))(model)
        updates, state = make.update(grads, state, model, value=loss)
        return eqx.apply_updates(model, updates), state, loss

    def train_step():
        nonlocal model, state
        model, state, loss = advance(model, state)
        return float(loss)

    assert_learns(train_step)
    eqx.tree_serialise_leaves(tmp_path / "state.eqx", state)
    assert eqx.tree_equal(eqx.tree_deserialise_leaves(tmp_path / "state.eqx", fresh), state)


def through_orbax(directory, saved, like):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "saved", saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(directory / "saved", like)


@each(LAYOUTS | MATRICES)
@quick("rprop-16bit")
def test_orbax_resumes_on_another_mesh_bit_for_bit(make, tmp_path):
    jitted, first = jax.jit(partial(step, make)), partial(shard, mesh=mesh_of(AxisType.Auto))
    saved = train(jitted, jax.jit(make.init)(first(sample(0))), first)
    other = jax.make_mesh((1, 4), ("x", "y"), (AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    params = shard(sample(0), other)
    restored = through_orbax(tmp_path, saved, (params, jax.jit(make.init)(params)))
    assert restored[0]["matrix"].sharding == NamedSharding(other, SPECS["matrix"])
    chex.assert_trees_all_equal(*jax.device_get((restored, saved)))
    if make in MATRICES.values():  # its sums are split otherwise on another mesh
        return
    chex.assert_trees_all_equal(
        jax.device_get(jitted(*restored, shard(sample(9), other))),
        jax.device_get(jitted(*saved, first(sample(9)))),
    )


MIXED_UP = [
    *(tuple(rmsprop(0.1, storage=s) for s in pair) for pair in permutations(STORAGES, 2)),
    *permutations([rprop(0.1), rprop(0.1, storage="16bit")]),
    *permutations([rprop(0.1), rprop(0.1, variant="rprop+"), rprop(0.1, retreat=True)], 2),
    *permutations([optax_rms.matrix_rprop(), optax_rms.kronecker_rprop()]),
    (optax.rmsprop(0.1, centered=True), rmsprop(0.1, centered=True)),
    (optax.rmsprop(0.1, momentum=0.9), rmsprop(0.1, momentum=0.9, lr_in_momentum=False)),
]


@pytest.mark.parametrize(
    ("old", "new", "library"),
    [(*pair, library) for pair in MIXED_UP for library in ("flax", "orbax")]
    + [(*pair, "equinox") for pair in MIXED_UP[:-2]],  # the last two have the same dtypes in order
)
@pytest.mark.parametrize("params", [tree(), noise(3)], ids=["tree", "array"])
@quick(
    "tree-old0-new0-flax",
    "tree-old28-new28-flax",
    "tree-old49-new49-equinox",
    "array-old16-new16-flax",
    "array-old26-new26-flax",
    "array-old38-new38-equinox",
)
def test_another_format_is_never_cast_silently(old, new, params, library, tmp_path):
    saved, like = old.init(params), new.init(params)
    try:
        if library == "flax":
            state = serialization.from_bytes(like, serialization.to_bytes(saved))
        elif library == "orbax":
            state = through_orbax(tmp_path, saved, like)
        else:
            eqx.tree_serialise_leaves(tmp_path / "state.eqx", saved)
            state = eqx.tree_deserialise_leaves(tmp_path / "state.eqx", like)
    except Exception as error:
        assert_is_a_refusal(library, error)
    else:  # Flax puts whatever it finds where it expects a bare array, and our checks see that
        with pytest.raises(AssertionError, match=r"convert_state|structure of the parameters"):
            new.update(params, state, params, value=0.0)


def test_orbax_opens_an_optax_checkpoint_unchanged(tmp_path):
    ours, theirs = (
        m.rmsprop(optax.constant_schedule(0.1), momentum=0.9) for m in (optax_rms, optax)
    )
    _, saved = scan(theirs, tree(), tree(3))
    chex.assert_trees_all_equal(through_orbax(tmp_path, saved, ours.init(tree())), saved)
