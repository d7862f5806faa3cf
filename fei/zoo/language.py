"""Language models: an LSTM and GPT."""

from fei import init, sym
from fei.graph.core import Symbol, function
from fei.graph.validation import check_int
from fei.zoo.blocks import maybe_dropout


@function
def lstm_language_model(
    ids: Symbol, vocabulary: int, *, width: int = 64, hidden: int = 256, layers: int = 1, dropout: float = 0
) -> Symbol:
    """A recurrent language model: an embedding, a stack of LSTM layers and a dense layer.

    Args:
        ids: Token ids of shape (batch, time).
        vocabulary: The number of distinct tokens.
        width: The embedding size.
        hidden: The size of each LSTM's hidden state.
        layers: The number of LSTM layers.
        dropout: The dropout rate after each LSTM layer.

    Returns:
        Next-token logits of shape (batch, time, vocabulary).

    Example:
        >>> logits = fei.zoo.lstm_language_model(sym.variable("ids"), 100)
        >>> logits.infer_shape(ids=(8, 16)).outputs
        {'head': (8, 16, 100)}
    """
    x = sym.embedding(ids, vocabulary, width, name="tokens")
    for layer in range(1, check_int(layers, "layers", 1) + 1):
        x = maybe_dropout(sym.lstm(x, hidden, name=f"lstm{layer}"), dropout)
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
    """A decoder-only transformer in GPT-2's layout (Radford et al., 2019), with tied input and output embeddings.

    Args:
        ids: Token ids of shape (batch, time).
        vocabulary: The number of distinct tokens.
        context: The maximum sequence length.
        width: The embedding size. Each MLP has `4 * width` hidden units.
        heads: The number of attention heads.
        layers: The number of transformer blocks.
        dropout: The dropout rate after the embeddings, and on each residual branch.

    Returns:
        Next-token logits of shape (batch, time, vocabulary).

    Example:
        >>> logits = fei.zoo.gpt(sym.variable("ids"), 100, layers=2)
        >>> logits.infer_shape(ids=(8, 16)).outputs
        {'head': (8, 16, 100)}
    """
    tokens = sym.variable("tokens.weight", init=init.Normal(0.02))
    positions = sym.variable("positions.weight", init=init.Normal(0.02))
    x = sym.embedding(ids, vocabulary, width, weight=tokens, name="tokens")
    x += sym.embedding(sym.arange(sym.size(ids, 1)), context, width, weight=positions, name="positions")
    x = maybe_dropout(x, dropout)
    for layer in range(1, check_int(layers, "layers", 1) + 1):
        with sym.scope(f"block{layer}"):
            y = sym.multi_head_attention(sym.layer_norm(x, name="norm1"), heads, causal=True, name="attention")
            x += maybe_dropout(y, dropout)
            y = sym.gelu(sym.fully_connected(sym.layer_norm(x, name="norm2"), 4 * width, name="fc1"))
            x += maybe_dropout(sym.fully_connected(y, width, name="fc2"), dropout)
    return sym.fully_connected(sym.layer_norm(x, name="norm"), vocabulary, weight=tokens, bias=False, name="head")
