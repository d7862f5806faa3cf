"""Language models: from token ids (batch, time) to the logits of each next token (batch, time, vocabulary)."""

from fei import init, sym
from fei.graph.core import Symbol, function
from fei.graph.validation import check_int


@function
def lstm_language_model(
    ids: Symbol, vocabulary: int, *, width: int = 64, hidden: int = 256, layers: int = 1, dropout: float = 0
) -> Symbol:
    """An embedding of `width`, some LSTM layers, and a dense layer."""
    x = sym.embedding(ids, vocabulary, width, name="tokens")
    for level in range(1, check_int(layers, "layers", 1) + 1):
        x = _dropped(sym.lstm(x, hidden, name=f"lstm{level}"), dropout)
    return sym.fully_connected(x, vocabulary, name="head")


@function
def gpt(
    ids: Symbol,
    vocabulary: int,
    *,
    context: int = 256,
    width: int = 128,
    heads: int = 4,
    layers: int = 4,
    dropout: float = 0,
) -> Symbol:
    """A decoder in GPT-2's layout (Radford et al., 2019), for up to `context` tokens. Its head is tied to its input."""
    tokens = sym.variable("tokens.weight", init=init.Normal(0.02))
    positions = sym.variable("positions.weight", init=init.Normal(0.02))
    x = sym.embedding(ids, vocabulary, width, weight=tokens, name="tokens")
    x += sym.embedding(sym.arange(sym.size(ids, 1)), context, width, weight=positions, name="positions")
    x = _dropped(x, dropout)
    for level in range(1, check_int(layers, "layers", 1) + 1):
        with sym.scope(f"block{level}"):
            y = sym.multi_head_attention(sym.layer_norm(x, name="norm1"), heads, causal=True, name="attention")
            x += _dropped(y, dropout)
            y = sym.gelu(sym.fully_connected(sym.layer_norm(x, name="norm2"), 4 * width, name="fc1"))
            x += _dropped(sym.fully_connected(y, width, name="fc2"), dropout)
    return sym.fully_connected(sym.layer_norm(x, name="norm"), vocabulary, weight=tokens, bias=False, name="head")


def _dropped(x: Symbol, rate: float) -> Symbol:
    return sym.dropout(x, rate) if rate else x
