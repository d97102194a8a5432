"""The speed peer in JAX: the Llama of torch_peer.py in f32, as one compiled step on one device with all the cores.

A step is forward, backward, clipping and AdamW, and updates its state in place. Prints one line of JSON.
"""

import argparse
import functools
import json
import re
import resource
import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Tree = Any  # Arrays in nested dictionaries and lists.
LR, BETA1, BETA2, WEIGHT_DECAY = 3e-4, 0.9, 0.95, 0.1


def make_weights(vocabulary: int, width: int, mlp: int, layers: int, heads: int, kv_heads: int) -> Tree:
    rng = np.random.default_rng(0)

    def matrices(**shapes: tuple[int, int]) -> Tree:
        return {name: jnp.array(0.02 * rng.standard_normal(shape, np.float32)) for name, shape in shapes.items()}

    def block() -> Tree:
        kv = (width, width // heads * kv_heads)
        attention = matrices(q=(width, width), k=kv, v=kv, o=(width, width))
        feed_forward = matrices(gate=(width, mlp), up=(width, mlp), down=(mlp, width))
        return {"attention_norm": jnp.ones(width), "mlp_norm": jnp.ones(width), **attention, **feed_forward}

    ends = matrices(embed=(vocabulary, width), head=(width, vocabulary))
    return {**ends, "norm": jnp.ones(width), "blocks": [block() for _ in range(layers)]}


def rms_norm(x: Array, weight: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * weight


def rotate(x: Array) -> Array:
    """`x` is [batch, seq, heads, head]."""
    _, seq, _, head = x.shape
    angles = np.outer(np.arange(seq), 1e4 ** (-np.arange(0, head, 2) / head)).astype(np.float32)[:, None]
    cos, sin = np.cos(angles), np.sin(angles)
    low, high = jnp.split(x, 2, -1)
    return jnp.concatenate((low * cos - high * sin, high * cos + low * sin), -1)


def loss_of(weights: Tree, tokens: Array, head: int) -> Array:
    # XLA's products are fastest on plain matrices, so the activations are [tokens, features].
    x = weights["embed"][tokens[:, :-1].ravel()]
    for block in weights["blocks"]:
        h = rms_norm(x, block["attention_norm"])
        q, k, v = ((h @ block[name]).reshape(len(tokens), tokens.shape[1] - 1, -1, head) for name in "qkv")
        x += jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True).reshape(x.shape) @ block["o"]
        h = rms_norm(x, block["mlp_norm"])
        x += (jax.nn.silu(h @ block["gate"]) * (h @ block["up"])) @ block["down"]
    logits = rms_norm(x, weights["norm"]) @ weights["head"]
    return jnp.mean(jax.nn.logsumexp(logits, -1) - logits[jnp.arange(len(logits)), tokens[:, 1:].ravel()])


@functools.partial(jax.jit, donate_argnums=0, static_argnames="head")
def train_step(state: Tree, tokens: Array, step: int, head: int) -> tuple[Tree, Array]:
    weights, means, variances = state
    loss, grads = jax.value_and_grad(loss_of)(weights, tokens, head)
    clip = jnp.minimum(1, 1 / (jnp.sqrt(sum(jnp.vdot(grad, grad) for grad in jax.tree.leaves(grads))) + 1e-6))
    means = jax.tree.map(lambda mean, grad: BETA1 * mean + (1 - BETA1) * clip * grad, means, grads)
    variances = jax.tree.map(
        lambda variance, grad: BETA2 * variance + (1 - BETA2) * (clip * grad) ** 2, variances, grads
    )

    def update(weight: Array, mean: Array, variance: Array) -> Array:
        direction = mean / (1 - BETA1**step) / (jnp.sqrt(variance / (1 - BETA2**step)) + 1e-8)
        return weight * (1 - LR * WEIGHT_DECAY) - LR * direction

    return (jax.tree.map(update, weights, means, variances), means, variances), loss


def peak_resident_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", required=True, help="as step_bench prints it: 'vocabulary=256 width=128 ...'")
    parser.add_argument("--device", choices=("cpu",), default="cpu")
    parser.add_argument("--dtype", choices=("f32",), default="f32")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--seq", type=int, default=256)
    parser.add_argument("--warmup", type=int, default=1)
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    shape = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", args.shape)}
    jax.config.update("jax_platforms", args.device)
    tokens = jnp.array(np.random.default_rng(0).integers(shape["vocabulary"], size=(args.batch, args.seq + 1)))

    idle = peak_resident_mib()
    weights = make_weights(**shape)
    state = (weights, jax.tree.map(jnp.zeros_like, weights), jax.tree.map(jnp.zeros_like, weights))
    seconds = []
    for step in range(1, args.warmup + args.steps + 1):
        start = time.perf_counter()
        state, loss = jax.block_until_ready(train_step(state, tokens, step, shape["width"] // shape["heads"]))
        seconds.append(time.perf_counter() - start)
    rate = args.batch * args.seq / statistics.median(seconds[args.warmup :])
    print(
        json.dumps(
            {"tokens/s": rate, "peak_MiB": peak_resident_mib() - idle, "loss": float(loss), "jax": jax.__version__}
        )
    )


if __name__ == "__main__":
    main()
