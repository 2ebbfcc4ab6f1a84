"""Train a network through a whitening and a clustering fit, or with gradients stopped.

The network embeds handwritten digits. Each batch's embeddings are whitened and then
clustered without labels. A cluster predicts the labels of the rows assigned to it.
"""

import dataclasses
import functools
import itertools
import sys
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

from experiments.config import ConfigError, PositiveInt
from experiments.report import Findings, print_table
from experiments.textbook.common import create_subplots
from jaxunsup import Status, gmm, kmeans, zca

# Whether to differentiate through the whitening fit, and through the clustering fit.
_GRADIENT_MASKS = {
    "through both": (True, True),
    "stopped at the clustering": (True, False),
    "stopped at both": (False, False),
}
_TRAINING_ROWS = 1200
_STEPS_PER_ROUND = 10
_WHITENING_EPS = 1e-4
_LABEL_PSEUDOCOUNT = 0.01  # Keeps the label probabilities of every cluster above 0.
_AVERAGED_ROUNDS = 5  # Each evaluation fits a new clustering, so one round is noisy.

Head = Literal["kmeans", "gmm"]
Network = list[tuple[Array, Array]]  # The weights and the bias of each layer.


@dataclasses.dataclass(frozen=True)
class Config:
    seeds: PositiveInt
    heads: list[Head]
    hidden: PositiveInt
    embedding: PositiveInt
    clusters: PositiveInt
    batch_size: PositiveInt
    rounds: PositiveInt
    learning_rate: float


class Digits(NamedTuple):
    images: Float[Array, "n 64"]
    labels: Int[Array, " n"]

    def select_rows(self, indices: Int[Array, " m"]) -> "Digits":
        return Digits(self.images[indices], self.labels[indices])


class Curves(NamedTuple):
    """Training metrics, with one value for each round of steps."""

    training_loss: Any
    test_accuracy: Any
    converged: Any  # The fraction of the clustering fits that converged.


def run(config: Config) -> Findings:
    if not config.clusters <= config.batch_size <= _TRAINING_ROWS:
        raise ConfigError(f"'batch_size' must be from 'clusters' to {_TRAINING_ROWS}")
    if not config.heads or not config.learning_rate > 0:
        raise ConfigError("'heads' must not be empty, and 'learning_rate' must be above 0")
    images, labels = load_digits(return_X_y=True)
    digits = Digits(jnp.asarray(images / 16, jnp.float32), jnp.asarray(labels))

    results = {}
    for head in config.heads:
        train_fn = jax.jit(functools.partial(_train_network, config, head, digits))
        for variant, gradient_mask in _GRADIENT_MASKS.items():
            print(f"Training with {head}, {variant}...", file=sys.stderr)
            keys = map(jax.random.key, range(config.seeds))
            runs = [train_fn(key, jnp.array(gradient_mask)) for key in keys]
            results[head, variant] = Curves(*np.stack(runs, axis=1))

    print_table(
        ["clustering", "gradient", "training loss", "test accuracy, %", "fits converged"],
        [
            [
                *name,
                _format_final_value(curves.training_loss, ".3f"),
                _format_final_value(100 * curves.test_accuracy, ".1f"),
                f"{curves.converged.mean():.1%}",
            ]
            for name, curves in results.items()
        ],
    )
    print(f"\nMeans and ranges over {config.seeds} seeds.")
    return Findings(
        {", ".join(name): curves._asdict() for name, curves in results.items()},
        {"curves": _plot_curves(results, config.heads)},
    )


def _train_network(
    config: Config,
    head: Head,
    digits: Digits,
    key: PRNGKeyArray,
    gradient_mask: Bool[Array, "2"],
) -> Curves:
    split_key, init_key, training_key = jax.random.split(key, 3)
    order = jax.random.permutation(split_key, len(digits.labels))
    training_set = digits.select_rows(order[:_TRAINING_ROWS])
    test_set = digits.select_rows(order[_TRAINING_ROWS:])
    optimizer = optax.adam(config.learning_rate)
    predict_fn = functools.partial(_predict_labels, head, config.clusters, gradient_mask)

    def compute_loss(network: Network, key: PRNGKeyArray) -> tuple[Array, Array]:
        batch = training_set.select_rows(
            jax.random.choice(key, _TRAINING_ROWS, (config.batch_size,), replace=False)
        )
        probs, status = predict_fn(key, network, batch, batch.images)
        return -jnp.log(probs[jnp.arange(config.batch_size), batch.labels]).mean(), status

    def run_step(state: Any, key: PRNGKeyArray) -> Any:
        network, opt_state = state
        outputs, gradient = jax.value_and_grad(compute_loss, has_aux=True)(network, key)
        updates, opt_state = optimizer.update(gradient, opt_state)
        return (optax.apply_updates(network, updates), opt_state), outputs

    def run_round(state: Any, key: PRNGKeyArray) -> tuple[Any, Curves]:
        keys = jax.random.split(key, _STEPS_PER_ROUND)
        state, outputs = jax.lax.scan(run_step, state, keys)
        losses, statuses = outputs
        probs, _ = predict_fn(key, state[0], training_set, test_set.images)
        accuracy = (probs.argmax(1) == test_set.labels).mean()
        return state, Curves(losses.mean(), accuracy, (statuses == Status.CONVERGED).mean())

    network = _init_network(init_key, [64, config.hidden, config.embedding])
    keys = jax.random.split(training_key, config.rounds)
    return jax.lax.scan(run_round, (network, optimizer.init(network)), keys)[1]


def _predict_labels(
    head: Head,
    k: int,
    gradient_mask: Bool[Array, "2"],
    key: PRNGKeyArray,
    network: Network,
    labeled: Digits,
    images: Float[Array, "m 64"],
) -> tuple[Float[Array, "m 10"], Int[Array, ""]]:
    """Fit to `labeled`. Return label probabilities for `images`, and the fit's status."""
    embeddings = [_embed_images(network, x) for x in (labeled.images, images)]
    whitening = zca.fit(embeddings[0], eps=_WHITENING_EPS).params
    whitening = _mask_gradient(gradient_mask[0], whitening)
    whitened = [zca.transform(whitening, x) for x in embeddings]
    fit: Any
    assign_fn: Any
    if head == "kmeans":
        fit = kmeans.fit(key, whitened[0], k, n_init=3)
        assign_fn = functools.partial(kmeans.soft_assign, temperature=2.0)
    else:
        fit = gmm.fit(key, whitened[0], k, n_init=2, covariance="tied")
        assign_fn = gmm.e_step
    labeled_resp, resp = (
        assign_fn(_mask_gradient(gradient_mask[1], fit.params), x) for x in whitened
    )
    counts = labeled_resp.T @ jax.nn.one_hot(labeled.labels, 10) + _LABEL_PSEUDOCOUNT
    return resp @ (counts / counts.sum(1, keepdims=True)), fit.status


def _mask_gradient(keep: Bool[Array, ""], params: Any) -> Any:
    """Stop the gradient unless `keep`, a traced value, so that variants share a program."""
    return jax.tree.map(lambda a: jnp.where(keep, a, jax.lax.stop_gradient(a)), params)


def _init_network(key: PRNGKeyArray, widths: list[int]) -> Network:
    initializer = jax.nn.initializers.lecun_normal()
    return [
        (initializer(jax.random.fold_in(key, layer), shape), jnp.zeros((1, shape[1])))
        for layer, shape in enumerate(itertools.pairwise(widths))
    ]


def _embed_images(network: Network, x: Float[Array, "n 64"]) -> Float[Array, "n e"]:
    (hidden_weights, hidden_bias), (output_weights, output_bias) = network
    return jnp.tanh(x @ hidden_weights + hidden_bias) @ output_weights + output_bias


def _format_final_value(curve: Float[np.ndarray, "seeds rounds"], spec: str) -> str:
    """Average the last rounds, and format the mean and the range over the seeds."""
    values = curve[:, -_AVERAGED_ROUNDS:].mean(1)
    return f"{values.mean():{spec}} ({values.min():{spec}} to {values.max():{spec}})"


def _plot_curves(results: dict[tuple[Head, str], Curves], heads: list[Head]) -> Figure:
    figure, axes = create_subplots(len(heads), 2, (4.5, 3.2))
    for (head, variant), curves in results.items():
        head_axes, title = axes[heads.index(head)], f"zca.fit, then {head}.fit"
        for ax, name, values in zip(head_axes, Curves._fields, curves, strict=False):
            steps = _STEPS_PER_ROUND * np.arange(1, values.shape[1] + 1)
            ax.plot(steps, values.mean(0), label=variant)
            ax.fill_between(steps, values.min(0), values.max(0), alpha=0.15)
            ax.set(xlabel="training step", ylabel=name.replace("_", " "), title=title)
        head_axes[0].set_yscale("log")
    axes[0, 1].legend(title="gradient")
    return figure
