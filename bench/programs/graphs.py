"""Jraph's graph networks, in Haiku."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from programs.common import Function, Job, integers, normal, program, training


def _node_classifier(forward: Function, nodes: int, edges: int, features: int) -> Job:
    import haiku as hk
    import jraph

    senders, receivers = integers(nodes, 2, edges)
    counts = jnp.array([nodes]), jnp.array([edges])
    graph = jraph.GraphsTuple(
        normal(nodes, features), normal(edges, 8), receivers, senders, None, *counts
    )
    network = hk.without_apply_rng(hk.transform(forward))

    def loss(params: Any, graph: Any, labels: Array) -> Array:
        logits = network.apply(params, graph)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    params = jax.jit(network.init)(jax.random.key(0), graph)
    return training(loss, params, graph, integers(7, nodes))


@program("graph convolution (Jraph)")
def _gcn() -> Job:
    import haiku as hk
    import jraph

    def forward(graph: Any) -> Array:
        first = hk.Sequential([hk.Linear(64), jax.nn.relu])
        graph = jraph.GraphConvolution(first, add_self_edges=True)(graph)
        return jraph.GraphConvolution(hk.Linear(7), add_self_edges=True)(graph).nodes

    return _node_classifier(forward, 2708, 10_556, 1433)


@program("message passing, with layer norms (Jraph)", held_out=True)
def _interaction_network() -> Job:
    import haiku as hk
    import jraph

    @jraph.concatenated_args
    def update(x: Array) -> Array:
        return hk.LayerNorm(-1, True, True)(hk.nets.MLP([64, 64])(x))

    def forward(graph: Any) -> Array:
        for _ in range(3):
            graph = jraph.InteractionNetwork(update, update)(graph)
        return hk.Linear(7)(graph.nodes)

    return _node_classifier(forward, 1500, 9000, 16)
