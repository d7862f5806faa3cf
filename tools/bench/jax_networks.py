"""The workloads' networks in JAX, on channels-last images."""

import jax
import jax.numpy as jnp

from bench.workloads import MOBILE_BLOCKS

Params = dict[str, jax.Array]


class Layers:
    """The parameters by name. `statistics` collects the next running statistics."""

    def __init__(self, params: Params, statistics: Params) -> None:
        self.params, self.statistics = params, dict(statistics)

    def dense(self, name: str, x: jax.Array) -> jax.Array:
        return x @ self.params[f"{name}.weight"] + self.params[f"{name}.bias"]

    def convolution(self, name: str, x: jax.Array, stride: int = 1, pads: bool = False) -> jax.Array:
        weight = self.params[f"{name}.weight"]
        size, _, channels, _ = weight.shape
        pad = [(size // 2 * pads,) * 2] * 2
        if channels == 1 < x.shape[-1]:
            return _depthwise(jnp.pad(x, [(0, 0), *pad, (0, 0)]), weight, stride)
        return jax.lax.conv_general_dilated(x, weight, (stride,) * 2, pad, dimension_numbers=("NHWC", "HWIO", "NHWC"))

    def standardize(self, name: str, x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
        for key, value in ((f"{name}.running_mean", mean), (f"{name}.running_var", variance)):
            if key in self.statistics:
                self.statistics[key] = 0.9 * self.statistics[key] + 0.1 * value.ravel()
        return (x - mean) * jax.lax.rsqrt(variance + 1e-5) * self.params[f"{name}.gamma"] + self.params[f"{name}.beta"]

    def conv_norm(self, scope: str, suffix: object, x: jax.Array, stride: int = 1) -> jax.Array:
        x = self.convolution(f"{scope}.conv{suffix}", x, stride, pads=True)
        return self.standardize(f"{scope}.norm{suffix}", x, (0, 1, 2))


def _depthwise(padded: jax.Array, weight: jax.Array, stride: int) -> jax.Array:
    """As shifted products, which XLA fuses. Its grouped convolution is far slower on a CPU."""
    size = len(weight)
    rows, columns = (length - size + 1 for length in padded.shape[1:3])
    taps = [(i, j) for i in range(size) for j in range(size)]
    return sum(padded[:, i : i + rows : stride, j : j + columns : stride] * weight[i, j, 0] for i, j in taps)


def max_pool(x: jax.Array) -> jax.Array:
    batch, height, width, channels = x.shape
    return x.reshape(batch, height // 2, 2, width // 2, 2, channels).max(axis=(2, 4))


def mlp(net: Layers, x: jax.Array) -> jax.Array:
    return net.dense("fc3", jax.nn.relu(net.dense("fc2", jax.nn.relu(net.dense("fc1", x)))))


def lenet(net: Layers, x: jax.Array) -> jax.Array:
    x = x.transpose(0, 2, 3, 1)
    for name in ("conv1", "conv2"):
        x = max_pool(jax.nn.relu(net.convolution(name, x) + net.params[f"{name}.bias"]))
    x = x.transpose(0, 3, 1, 2).reshape(len(x), -1)  # in the order that the shared weights expect
    return net.dense("fc2", jax.nn.relu(net.dense("fc1", x)))


def resnet20(net: Layers, x: jax.Array) -> jax.Array:
    x = jax.nn.relu(net.conv_norm("stem", "", x.transpose(0, 2, 3, 1)))
    for stage in (1, 2, 3):
        for block in (1, 2, 3):
            scope, stride = f"stage{stage}.block{block}", 2 if stage > 1 and block == 1 else 1
            y = net.conv_norm(scope, 2, jax.nn.relu(net.conv_norm(scope, 1, x, stride)))
            x = jax.nn.relu(y + (net.conv_norm(scope, "_shortcut", x, stride) if stride > 1 else x))
    return net.dense("head", x.mean((1, 2)))


def mobilenet(net: Layers, x: jax.Array) -> jax.Array:
    x = jax.nn.relu6(net.conv_norm("stem", "", x.transpose(0, 2, 3, 1)))
    for i, (channels, filters, stride) in enumerate(MOBILE_BLOCKS, 1):
        y = jax.nn.relu6(net.conv_norm(f"block{i}", 1, x))
        y = net.conv_norm(f"block{i}", 3, jax.nn.relu6(net.conv_norm(f"block{i}", 2, y, stride)))
        x = y + x if channels == filters else y
    return net.dense("head", x.mean((1, 2)))


def lstm(net: Layers, ids: jax.Array) -> jax.Array:
    own = {name.removeprefix("lstm1.").removesuffix("_l0"): value for name, value in net.params.items()}

    def step(state: tuple[jax.Array, ...], x: jax.Array) -> tuple[tuple[jax.Array, ...], jax.Array]:
        i, f, g, o = jnp.split(x + state[0] @ own["weight_hh"], 4, axis=1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    projected = own["tokens.weight"].T[ids.T] @ own["weight_ih"] + (own["bias_ih"] + own["bias_hh"])
    _, hidden = jax.lax.scan(step, (jnp.zeros((len(ids), 256)),) * 2, projected)
    return net.dense("head", hidden).transpose(1, 0, 2)


def transformer(net: Layers, ids: jax.Array) -> jax.Array:
    x = net.params["tokens.weight"].T[ids] + net.params["positions.weight"].T
    for block in ("block1", "block2"):
        y = net.standardize(f"{block}.norm1", x, (2,))
        q, k, v = (
            net.dense(f"{block}.attention.{part}", y).reshape(*ids.shape, 4, -1) for part in ("query", "key", "value")
        )
        x += net.dense(
            f"{block}.attention.output", jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        )
        y = net.dense(f"{block}.fc1", net.standardize(f"{block}.norm2", x, (2,)))
        x += net.dense(f"{block}.fc2", jax.nn.gelu(y, approximate=False))
    return net.standardize("norm", x, (2,)) @ net.params["tokens.weight"]


NETWORKS = {"wide": mlp} | {
    network.__name__: network for network in (mlp, lenet, resnet20, mobilenet, lstm, transformer)
}
