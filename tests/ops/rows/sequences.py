import numpy as np

from fei import sym
from tests.ops.table import Row, normal, uniform

GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def step(cell, x, h, c, w, u, b, d):
    if cell == "lstm":
        i, f, g, o = np.split(w @ x + b + u @ h + d, 4)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        return sigmoid(o) * np.tanh(c), c
    if cell == "gru":
        (xr, xz, xn), (hr, hz, hn) = np.split(w @ x + b, 3), np.split(u @ h + d, 3)
        z = sigmoid(xz + hz)
        return (1 - z) * np.tanh(xn + sigmoid(xr + hr) * hn) + z * h, c
    total = w @ x + b + u @ h + d
    return np.tanh(total) if cell == "tanh" else np.maximum(total, 0), c


def recurrent(cell, batch=3, time=4, hidden=5, layers=1, directions=1, lengths=None, has_state=False):
    states, sweeps = 1 + (cell == "lstm"), layers * directions
    params = {}
    for level in range(layers):
        for side in ("", "_reverse")[:directions]:
            columns = {"weight_ih": [hidden * directions if level else 2], "weight_hh": [hidden]}
            for part in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"):
                params[f"r.{part}_l{level}{side}"] = uniform(-0.6, 0.6, GATES[cell] * hidden, *columns.get(part, []))

    def build(x, *first):
        settings = {"layers": layers, "bidirectional": directions == 2, "lengths": lengths, "return_state": True}
        if cell == "lstm":
            y, last = sym.lstm(x, hidden, state=first or None, name="r", **settings)
            return y, *last
        settings |= {"state": first[0] if first else None, "name": "r"}
        return sym.gru(x, hidden, **settings) if cell == "gru" else sym.rnn(x, hidden, activation=cell, **settings)

    def reference(x, *rest):
        first, weights = rest[: states * has_state], rest[states * has_state :]
        h, c = (first[i].copy() if first else np.zeros((sweeps, batch, hidden)) for i in (0, -1))
        for level in range(layers):
            y = np.zeros((batch, time, directions, hidden))
            for row, side in np.ndindex(batch, directions):
                i = level * directions + side
                for t in range(lengths[row] if lengths else time)[:: 1 - 2 * side]:
                    h[i, row], c[i, row] = step(cell, x[row, t], h[i, row], c[i, row], *weights[4 * i : 4 * i + 4])
                    y[row, t, side] = h[i, row]
            x = y.reshape(batch, time, -1)
        return (x, h, c)[: 1 + states]

    inputs = [normal(batch, time, 2), *[normal(sweeps, batch, hidden)] * (states * has_state)]
    return Row(f"recurrent {cell} {batch} {time} {hidden} {layers} {directions}", build, reference, inputs, params)


def attend(q, k, v, heads, allowed=True):
    q, k, v = (x.reshape(*x.shape[:2], heads, -1) for x in (q, k, v))
    weights = np.exp(np.einsum("nqhd,nkhd->nhqk", q, k) / np.sqrt(q.shape[-1])) * allowed
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    return np.einsum("nhqk,nkhd->nqhd", weights, v).reshape(*q.shape[:2], -1)


def attention(name, allowed, keys=5, **settings):
    return Row(
        f"attention {name}",
        lambda q, k, v: sym.attention(q, k, v, 2, **settings),
        lambda q, k, v: attend(q, k, v, 2, allowed),
        [normal(2, 5, 6), normal(2, keys, 6), normal(2, keys, 4)],
    )


def grouped(q, k, v):
    k, v = (x.reshape(2, 5, 2, -1).repeat(3, 2).reshape(2, 5, -1) for x in (k, v))
    return attend(q, k, v, 6, np.tri(5) * PADDING[:, None, None])


def rotary(name, positions, head, speeds, **settings):
    def reference(x):
        heads, pairs = x.reshape(2, 5, 3, head).copy(), np.arange(len(speeds))
        a, b = (2 * pairs, 2 * pairs + 1) if settings.get("interleaved") else (pairs, pairs + len(speeds))
        turned = (heads[..., a] + 1j * heads[..., b]) * np.exp(1j * positions[..., None, None] * speeds)
        heads[..., a], heads[..., b] = turned.real, turned.imag
        return heads.reshape(x.shape)

    def build(x):
        return sym.rotary_embedding(x, positions, 3, **settings)

    return Row(f"rotary_embedding {name}", build, reference, [normal(2, 5, 3 * head)])


def multi_head(x, source, wq, wk, wv, wo, bq, bk, bv, bo):
    return attend(x @ wq.T + bq, source @ wk.T + bk, source @ wv.T + bv, 3) @ wo.T + bo


PADDING = np.array([[0, 1, 1, 0, 1], [1, 1, 0, 0, 0]])
PAIRS = np.arange(2 * 5 * 19).reshape(2, 5, 19) % 3 > 0
PARTS = {"query": 6, "key": 4, "value": 4, "output": 6}

ROWS = [
    recurrent("lstm", batch=1, time=3, hidden=19),
    recurrent("lstm", time=3, directions=2, lengths=[3, 1, 0], has_state=True),
    recurrent("gru", time=2, layers=2),
    recurrent("gru", time=3, directions=2, lengths=[2, 3, 1], has_state=True),
    recurrent("tanh", time=2, layers=2, directions=2, lengths=[2, 1, 2], has_state=True),
    recurrent("relu", time=1),
    attention("plain", True, keys=19),
    attention("causal", np.tri(5), causal=True),
    attention("causal with padding", np.tri(5) * PADDING[:, None, None], causal=True, mask=PADDING),
    attention("with a mask for each pair", PAIRS[:, None], keys=19, mask=PAIRS),
    Row(
        "attention with grouped queries",
        lambda q, k, v: sym.attention(q, k, v, 6, kv_heads=2, causal=True, mask=PADDING),
        grouped,
        [normal(2, 5, 18), normal(2, 5, 6), normal(2, 5, 4)],
    ),
    rotary("in halves, far into a text", np.arange(5) + 8000, 36, 10000 ** -(np.arange(18) / 18)),
    rotary("interleaved", PADDING.cumsum(1), 22, 50 ** -(np.arange(11) / 11), base=50, interleaved=True),
    rotary("of part of a head", PADDING.cumsum(1) - 2, 7, np.array([1, 0.01]), width=4),
    rotary("with given frequencies", np.arange(5), 7, np.array([0.3, 2]), frequencies=[0.3, 2], interleaved=True),
    Row(
        "attention as a layer",
        lambda x, source: sym.multi_head_attention(x, 3, source=source, name="a"),
        multi_head,
        [normal(2, 3, 6), normal(2, 5, 4)],
        {f"a.{part}.weight": uniform(-0.5, 0.5, 6, width) for part, width in PARTS.items()}
        | {f"a.{part}.bias": normal(6) for part in PARTS},
    ),
]
