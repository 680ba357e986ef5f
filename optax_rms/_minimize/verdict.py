"""Judges whether a point is a minimum, and if not, where and with what steps to go on.

Two witnesses must agree. The curvature must show that Newton's step would gain nothing that
counts, and the loss itself must rise at probes to both sides along each direction. No test changes
if the loss or a parameter is multiplied by a constant.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from optax_rms._base.vectors import inverse, largest, length, times
from optax_rms._minimize.curvature import Survey
from optax_rms._minimize.problem import Point, Problem, for_each

_FAR = 0.25  # how far a probe goes where there is no curvature, as a share of any weight's scale
_CLEAR = 1000  # a probe aims to change the loss by this many times its noise
_COARSE = 1e-4  # where rounding may hide more than this share of the loss, a pass is in doubt


class Verdict(NamedTuple):
    """What the check of a point found.

    Attributes:
      passes: Whether nothing speaks against a minimum.
      is_firm: Whether the loss is also curved in every direction, which leaves no doubt.
      is_flat: For each direction, whether the loss does not depend on it at all.
      is_regular: Whether each direction is curved or flat, so that the minimum has a derivative.
      margin: The least fall in the loss that counts as a gain.
      answer: What to return if the point passes.
      start: Where to go on from.
      steps: The steps to go on with, one in each row.
    """

    passes: Array
    is_firm: Array
    is_flat: Array
    is_regular: Array
    margin: Array
    answer: Point
    start: Array
    steps: Array


class _Model(NamedTuple):
    """What the survey says about each of its directions, in multiples of that direction."""

    gain: Array  # of Newton's step along it
    newton: Array  # that step
    reach: Array  # how far it goes before some weight has changed by its scale
    shows_nearby: Array  # whether it curves upward by enough to show within its reach
    is_convex: Array  # clearly so, however slightly
    is_concave: Array


def judge(problem: Problem, point: Point, survey: Survey) -> Verdict:
    """The verdict on `point`."""
    (weights, value, _), directions, eps = point, survey.directions, problem.eps
    size, is_used = jnp.abs(value), directions.any(1)
    rounding = jnp.square(eps * weights * survey.stiffness).sum() / 2  # what rounding them costs
    allowed = problem.tolerance * size + rounding
    noise = 4 * (eps * size + rounding) + 2 * jnp.sqrt(size) * jnp.sqrt(rounding)
    margin, aim = allowed + noise, _CLEAR * noise + 16 * allowed
    model = _model(problem, point, survey, noise)

    roots = jnp.sqrt(jnp.where(survey.curvatures == 0, 1, jnp.abs(survey.curvatures)))
    distances = jnp.maximum(jnp.sqrt(2 * aim) / roots, _FAR * eps ** (1 / 3) * model.reach)
    near = _FAR * model.reach
    near = jnp.where(model.shows_nearby | model.is_concave, jnp.minimum(distances, near), near)
    # A weight that starts and ends near 0 has too small a scale to show a slight curvature.
    goes_far = model.is_convex & ~model.shows_nearby
    distances = jnp.where(goes_far, distances, near)
    ways = distances[:, None] * directions
    is_idle = _is_idle(problem, point, survey, noise)
    wanted = jnp.concatenate(
        [
            _shortcuts(problem, weights, times(directions.T, model.newton)),
            _far_points(problem, weights, is_idle),
            weights[None] + ways,
            weights[None] - ways,
        ]
    )
    probes = problem.clip(wanted)
    values = for_each(problem.loss, probes)
    is_nan, changes = jnp.isnan(values), jnp.where(jnp.isnan(values), jnp.inf, values - value)
    far, sides = slice(2, 6), changes[6:].reshape(2, -1)
    is_blocked = (probes != wanted).any(1)[6:].reshape(2, -1)

    rises = ((sides > noise) | is_blocked).all(0)
    is_as_foretold = ((sides < 100 * aim) | is_blocked).all(0)
    is_curved = rises & (model.shows_nearby | (goes_far & is_as_foretold))
    is_level = (sides <= 30 * noise).all(0) & ~is_curved
    # Level here but not further off is a plateau. Level to one side only is the edge of one.
    differs_far_off = ((jnp.abs(changes) > margin) & ~is_nan)[far].any()
    has_level = (is_used & is_level).any() | (is_idle & ~directions.any(0)).any()
    is_plateau = has_level & (
        differs_far_off | _has_saturated(problem, weights, is_idle & has_level)
    )
    is_plateau |= problem.is_free(point).all() & (is_level | ~is_used).all()
    is_sound = ~is_used | is_curved
    is_plateau |= _is_running_off(
        problem, weights, jnp.where(is_sound, 0, near)[:, None] * directions
    )
    falls = changes.min() < -margin
    passes = (
        point.is_finite
        & survey.is_complete
        & (model.gain.sum() <= allowed)
        & (~is_used | ((rises | is_level) & ~model.is_concave)).all()
        & (changes[2:].min() >= -margin)  # the shortcuts are too near to tell a fall from noise
        & ~is_plateau
    )
    is_precise = problem.has_hessian & (rounding <= jnp.maximum(_COARSE, problem.tolerance) * size)
    is_firm = passes & is_sound.all() & (is_precise | (size <= 4 * rounding))

    # With these steps, matrix Rprop's next move is Newton's. Doubtful directions get long ones.
    is_bowl = is_used & (model.newton != 0) | is_sound
    decrement = jnp.sqrt(2 * jnp.where(is_bowl, model.gain, 0).sum() + noise)
    longest = jnp.maximum(0.1 * model.reach, jnp.abs(model.newton))
    lengths = jnp.where(is_bowl, jnp.minimum(decrement / roots, longest), 0.1 * model.reach)
    nudge = times(directions.T, jnp.where(is_sound | is_level, 0, 0.01 * model.reach))
    # Newton's step adds digits to the weights that the loss is too coarse to ask for.
    shortcut = jnp.where((changes[0] < changes[1] - noise) | (values[0] == 0), 0, 1)
    takes_shortcut = (
        (model.gain.sum() > allowed) & ~model.is_concave.any() & (changes[shortcut] <= 10 * noise)
    )
    start = jnp.where(takes_shortcut, probes[shortcut], problem.clip(weights + nudge))
    start = jnp.where(falls, probes[jnp.argmin(changes)], start)
    lengths *= jnp.where((start == probes[shortcut]).all(), 0.1, 1)  # little of the way is left
    answer = Point(probes[shortcut], values[shortcut], point.gradient)
    return Verdict(
        passes,
        is_firm,
        is_level,
        (is_sound | is_level).all(),
        margin,
        optax.tree.where(changes[shortcut] <= noise, answer, point),
        start,
        lengths[:, None] * directions,
    )


def _model(problem: Problem, point: Point, survey: Survey, noise: Array) -> _Model:
    directions, curvatures, eps = survey.directions, survey.curvatures, problem.eps
    gradient = jnp.where(problem.is_free(point), point.gradient, 0)
    slopes, scale = times(directions, gradient), problem.scale(point.weights)[None]
    roots, reach = jnp.sqrt(jnp.abs(curvatures)), 1 / largest(directions / scale)[:, 0]

    # Two things can pass for curvature. One is rounding, in proportion to `gross`: the root of the
    # curvature that a direction would have if its weights did not cancel. The other is the gradient
    # that is left beside the floor of a bent valley, such as that of a·b = 1.
    gross = length(directions * survey.stiffness[None])
    least = 30 * eps * gross
    blur = least if problem.has_hessian else problem.difference * gross
    bending = 4 * times(jnp.abs(directions) / scale * jnp.abs(directions), jnp.abs(gradient))
    is_real = jnp.abs(curvatures) > blur**2 + bending
    is_clear = jnp.abs(curvatures) > blur**2 + bending + 30 * eps * gross**2

    # With no real curvature, assume the least, unless the slope too is lost in rounding.
    excess = jnp.maximum(jnp.abs(slopes) - 2 * eps * jnp.sqrt(jnp.abs(point.value)) * gross, 0)
    at_worst = jnp.where(least > 0, jnp.square(excess * inverse(least)) / 2, jnp.inf)
    at_worst = jnp.where(excess > 0, jnp.minimum(at_worst, excess * reach), 0)
    gain = jnp.where(is_real, jnp.square(slopes * inverse(roots)) / 2, at_worst)

    is_bowl = (curvatures > 0) & (roots > blur)
    newton = jnp.where(is_bowl, -slopes * inverse(curvatures), 0)
    shows_nearby = is_bowl & is_real & (roots * _FAR * reach > jnp.sqrt(32 * noise))
    return _Model(gain, newton, reach, shows_nearby, is_clear & is_bowl, is_clear & ~is_bowl)


def _shortcuts(problem: Problem, weights: Array, newton: Array) -> Array:
    """The point with its tiny weights at 0, which they would never reach, and Newton's point."""
    is_tiny = jnp.abs(weights) < problem.eps**0.5 * problem.units
    return jnp.stack([jnp.where(is_tiny, 0, weights + newton), weights + newton])


def _is_idle(problem: Problem, point: Point, survey: Survey, noise: Array) -> Array:
    """Whether each weight is free, and yet has no effect on the loss nearby."""
    way = _FAR * problem.scale(point.weights)
    effect = jnp.square(way * survey.stiffness) / 2 + jnp.abs(way * point.gradient)
    return problem.is_free(point) & (effect <= 30 * noise)


def _far_points(problem: Problem, weights: Array, is_idle: Array) -> Array:
    """Points that give idle weights their best chance to show that the loss does depend on them."""
    way = _FAR * problem.scale(weights)
    values = problem.start, 0 * weights, weights + way, weights - way
    return jnp.stack([jnp.where(is_idle, value, weights) for value in values])


def _has_saturated(problem: Problem, weights: Array, is_idle: Array) -> Array:
    """Whether an idle weight is lost in a function that has levelled out, like a tail of exp(−x²).

    The loss then reads the weight, so that NaN shows, and yet stays finite when it is infinite. A
    weight that is never read fails the first test, and one that is multiplied by 0 the second.
    """

    def test_next(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        is_next = jnp.arange(weights.size) == jnp.argmax(carry[0])
        ends = jnp.array([jnp.nan, jnp.inf, -jnp.inf], weights.dtype)
        values = jax.vmap(lambda end: problem.loss(jnp.where(is_next & is_idle, end, weights)))(
            ends
        )
        return carry[0] & ~is_next, jnp.isnan(values[0]) & jnp.isfinite(values[1:]).any()

    return lax.while_loop(lambda c: c[0].any() & ~c[1], test_next, (is_idle, jnp.bool_(False)))[1]


def _is_running_off(problem: Problem, weights: Array, flat_ways: Array) -> Array:
    """Whether a weight with no curvature to stop it has grown far, as in a valley with no end."""
    takes_part = (jnp.abs(flat_ways) > 0.1 * _FAR * problem.scale(weights)[None]).any(0)
    return (takes_part & (jnp.abs(weights) > 1000 * problem.units)).any()


def is_at_kink(problem: Problem, point: Point, margin: Array, is_asked: Array) -> Array:
    """Whether the slope jumps within some tiny way downhill, and then hardly changes any more."""
    scale = problem.scale(point.weights)
    slopes = jnp.where(problem.is_free(point), scale * point.gradient, 0)
    way = -scale * slopes / largest(slopes)
    here = (point.gradient * way).sum()

    def slope_at(distance: Array) -> Array:
        return (problem.evaluate(problem.clip(point.weights + distance * way)).gradient * way).sum()

    def test_next(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        near, further = jax.vmap(slope_at)(jnp.stack([carry[0], 2 * carry[0]]))
        return 4 * carry[0], near - here > jnp.maximum(-here / 4, 10 * jnp.abs(further - near))

    def goes_on(carry: tuple[Array, Array]) -> Array:
        is_steep = -here * problem.eps**0.25 > margin  # or rounding alone could make the jump
        return is_asked & is_steep & (carry[0] < problem.eps**0.25) & ~carry[1]

    return lax.while_loop(
        goes_on, test_next, (jnp.asarray(problem.eps, way.dtype), jnp.bool_(False))
    )[1]
