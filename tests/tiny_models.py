"""Tiny random checkpoints in Hugging Face's formats, each with its network written out in NumPy.

A formula asks for each tensor by name and shape. The first call makes the tensors, which `write` then saves.
"""

import json
import math

import numpy as np
import safetensors.numpy

WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    *["the", "a", "film", "plot", "was", "is", "good", "great", "bad", "awful", "dull", "fun", "not", "very"],
]
_TEXT = {"vocab_size": len(WORDS), "max_position_embeddings": 16, "hidden_size": 8, "intermediate_size": 12}
_TEXT |= {"num_hidden_layers": 2, "num_attention_heads": 2}
_VIT = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
_CLASSES = {"id2label": {"0": "a", "1": "b", "2": "c"}}
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # a language model's first ids. Then come the bytes.
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_LANGUAGE = {"vocab_size": 259, "bos_token_id": 1, "eos_token_id": 2}
_LLAMA = _LANGUAGE | {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA |= {"num_key_value_heads": 2, "max_position_embeddings": 256, "rope_theta": 100, "tie_word_embeddings": True}
CONFIGS = {
    "llama": _LLAMA | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
    "qwen2": _LLAMA | {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]},
    "qwen3": _LLAMA
    | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "head_dim": 16, "tie_word_embeddings": False},
    "gpt2": _LANGUAGE
    | {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_positions": 256, "n_embd": 32, "n_layer": 2}
    | {"n_head": 4},
    "bert": _TEXT | {"model_type": "bert", "pad_token_id": 0},
    "roberta": _TEXT | _CLASSES | {"model_type": "roberta", "pad_token_id": 1, "type_vocab_size": 1},
    "distilbert": _CLASSES
    | {"model_type": "distilbert", "vocab_size": len(WORDS), "max_position_embeddings": 16, "dim": 8}
    | {"hidden_dim": 12, "n_layers": 2, "n_heads": 2},
    "vit": _VIT | _CLASSES | {"model_type": "vit", "intermediate_size": 12},
    "dinov2": _VIT | {"model_type": "dinov2", "mlp_ratio": 2},
    "resnet": _CLASSES | {"model_type": "resnet", "embedding_size": 4, "hidden_sizes": [8, 16], "depths": [2, 1]},
    "timm": {
        "architecture": "resnet18",
        "num_classes": 3,
        "pretrained_cfg": {"input_size": [3, 8, 8], "crop_pct": 0.8, "interpolation": "bicubic"}
        | {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]},
    },
}
PREPROCESSOR = {"size": 8, "crop_size": 8, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}


class Weights(dict):
    """The tensors by name, and the layers that use them."""

    def __call__(self, name, *shape):
        if name not in self:
            array = np.random.default_rng(len(self)).normal(size=shape) / math.prod(shape[1:]) ** 0.5
            self[name] = (abs(array) + 0.5 if name.endswith("running_var") else array).astype("float32")
        return self[name].astype("float64")

    def dense(self, x, name, units):
        return x @ self(f"{name}.weight", units, x.shape[-1]).T + self(f"{name}.bias", units)

    def norm(self, x, name, eps):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
        return x * self(f"{name}.weight", x.shape[-1]) + self(f"{name}.bias", x.shape[-1])

    def attention(self, x, names, mask=True):
        q, k, v = (self.dense(x, name, 8).reshape(*x.shape[:2], 2, 4) for name in names)
        scores = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k) / 2) * mask
        return np.einsum("bhqk,bkhd->bqhd", scores / scores.sum(-1, keepdims=True), v).reshape(x.shape)

    def conv(self, x, name, filters, size, stride=1, pad=None):
        weight = self(f"{name}.weight", filters, x.shape[1], size, size)
        return np.einsum("nchwij,fcij->nfhw", windows(x, size, stride, pad), weight, optimize=True)

    def conv_norm(self, x, conv, norm, filters, size, stride=1):
        keys = ("weight", "bias", "running_mean", "running_var")
        scale, shift, mean, variance = (self(f"{norm}.{key}", filters)[:, None, None] for key in keys)
        return (self.conv(x, conv, filters, size, stride) - mean) / np.sqrt(variance + 1e-5) * scale + shift


def windows(x, size, stride, pad=None):
    x = np.pad(x, [(0, 0)] * 2 + [(size // 2 if pad is None else pad,) * 2] * 2)
    return np.lib.stride_tricks.sliding_window_view(x, (size, size), (2, 3))[:, :, ::stride, ::stride]


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2


def relu(x):
    return np.maximum(x, 0)


def pooled_text(x, mask):
    return {"last_hidden_state": x, "pooled": (x * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)}


def bert(w, input_ids, attention_mask, token_type_ids=0, base="", positions=None, types=2):
    x = w(f"{base}embeddings.word_embeddings.weight", len(WORDS), 8)[input_ids]
    x += w(f"{base}embeddings.token_type_embeddings.weight", types, 8)[token_type_ids]
    positions = np.arange(x.shape[1]) if positions is None else positions
    x = w.norm(
        x + w(f"{base}embeddings.position_embeddings.weight", 16, 8)[positions], f"{base}embeddings.LayerNorm", 1e-12
    )
    for layer in (f"{base}encoder.layer.0", f"{base}encoder.layer.1"):
        names = [f"{layer}.attention.self.{part}" for part in ("query", "key", "value")]
        y = w.dense(w.attention(x, names, attention_mask[:, None, None]), f"{layer}.attention.output.dense", 8)
        x = w.norm(x + y, f"{layer}.attention.output.LayerNorm", 1e-12)
        y = w.dense(gelu(w.dense(x, f"{layer}.intermediate.dense", 12)), f"{layer}.output.dense", 8)
        x = w.norm(x + y, f"{layer}.output.LayerNorm", 1e-12)
    return pooled_text(x, attention_mask)


def roberta(w, input_ids, attention_mask):
    positions = np.where(input_ids == 1, 1, (input_ids != 1).cumsum(1) + 1)
    outputs = bert(w, input_ids, attention_mask, base="roberta.", positions=positions, types=1)
    first = np.tanh(w.dense(outputs["last_hidden_state"][:, 0], "classifier.dense", 8))
    return outputs | {"logits": w.dense(first, "classifier.out_proj", 3)}


def distilbert(w, input_ids, attention_mask):
    x = w("distilbert.embeddings.word_embeddings.weight", len(WORDS), 8)[input_ids]
    x += w("distilbert.embeddings.position_embeddings.weight", 16, 8)[: x.shape[1]]
    x = w.norm(x, "distilbert.embeddings.LayerNorm", 1e-12)
    for layer in ("distilbert.transformer.layer.0", "distilbert.transformer.layer.1"):
        y = w.attention(x, [f"{layer}.attention.{part}_lin" for part in "qkv"], attention_mask[:, None, None])
        x = w.norm(x + w.dense(y, f"{layer}.attention.out_lin", 8), f"{layer}.sa_layer_norm", 1e-12)
        y = w.dense(gelu(w.dense(x, f"{layer}.ffn.lin1", 12)), f"{layer}.ffn.lin2", 8)
        x = w.norm(x + y, f"{layer}.output_layer_norm", 1e-12)
    logits = w.dense(relu(w.dense(x[:, 0], "pre_classifier", 8)), "classifier", 3)
    return pooled_text(x, attention_mask) | {"logits": logits}


def patch_tokens(w, pixels, base):
    name = f"{base}embeddings.patch_embeddings.projection"
    patches = w.conv(pixels, name, 8, 4, 4, pad=0).reshape(len(pixels), 8, -1).swapaxes(1, 2) + w(f"{name}.bias", 8)
    first = w(f"{base}embeddings.cls_token", 1, 1, 8).repeat(len(pixels), 0)
    return np.concatenate([first, patches], 1) + w(f"{base}embeddings.position_embeddings", 1, 5, 8)


def vit_attention(w, x, layer):
    y = w.attention(x, [f"{layer}.attention.attention.{part}" for part in ("query", "key", "value")])
    return w.dense(y, f"{layer}.attention.output.dense", 8)


def vit(w, pixel_values):
    x = patch_tokens(w, pixel_values, "vit.")
    for layer in ("vit.encoder.layer.0", "vit.encoder.layer.1"):
        x = x + vit_attention(w, w.norm(x, f"{layer}.layernorm_before", 1e-12), layer)
        y = gelu(w.dense(w.norm(x, f"{layer}.layernorm_after", 1e-12), f"{layer}.intermediate.dense", 12))
        x = x + w.dense(y, f"{layer}.output.dense", 8)
    pooled = w.norm(x, "vit.layernorm", 1e-12)[:, 0]
    return {"pooled": pooled, "logits": w.dense(pooled, "classifier", 3)}


def dinov2(w, pixel_values):
    x = patch_tokens(w, pixel_values, "")
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        x = x + vit_attention(w, w.norm(x, f"{layer}.norm1", 1e-6), layer) * w(f"{layer}.layer_scale1.lambda1", 8)
        y = gelu(w.dense(w.norm(x, f"{layer}.norm2", 1e-6), f"{layer}.mlp.fc1", 16))
        x = x + w.dense(y, f"{layer}.mlp.fc2", 8) * w(f"{layer}.layer_scale2.lambda1", 8)
    return {"pooled": w.norm(x, "layernorm", 1e-6)[:, 0]}


def resnet(w, pixel_values):
    def conv(x, name, *settings):
        return w.conv_norm(x, f"resnet.{name}.convolution", f"resnet.{name}.normalization", *settings)

    x = windows(relu(conv(pixel_values, "embedder.embedder", 4, 7, 2)), 3, 2).max((-2, -1))
    for block, filters, stride in (("0.layers.0", 8, 1), ("0.layers.1", 8, 1), ("1.layers.0", 16, 2)):
        y = relu(conv(x, f"encoder.stages.{block}.layer.0", filters // 4, 1))
        y = relu(conv(y, f"encoder.stages.{block}.layer.1", filters // 4, 3, stride))
        y = conv(y, f"encoder.stages.{block}.layer.2", filters, 1)
        x = relu(y + (x if x.shape == y.shape else conv(x, f"encoder.stages.{block}.shortcut", filters, 1, stride)))
    return {"pooled": x.mean((2, 3)), "logits": w.dense(x.mean((2, 3)), "classifier.1", 3)}


def timm(w, pixel_values):
    x = windows(relu(w.conv_norm(pixel_values, "conv1", "bn1", 64, 7, 2)), 3, 2).max((-2, -1))
    for stage, index in np.ndindex(4, 2):
        block, filters, stride = f"layer{stage + 1}.{index}", 64 << stage, 2 if stage and not index else 1
        y = relu(w.conv_norm(x, f"{block}.conv1", f"{block}.bn1", filters, 3, stride))
        y = w.conv_norm(y, f"{block}.conv2", f"{block}.bn2", filters, 3)
        x = relu(
            y + (x if stride == 1 else w.conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", filters, 1, 2))
        )
    return {"pooled": x.mean((2, 3)), "logits": w.dense(x.mean((2, 3)), "fc", 3)}


def causal_attention(q, k, v, mask):
    """On (batch, time, heads, width). A query that sees no key gives zeros."""
    k, v = (x.repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[3] ** 0.5) * np.tri(q.shape[1]) * mask[:, None, None]
    weights = scores / np.maximum(scores.sum(-1, keepdims=True), 1e-300)
    return np.einsum("bhqk,bkhd->bqhd", weights, v).reshape(*q.shape[:2], -1)


def llama(w, input_ids, attention_mask, width=8, qkv_bias=False, qk_norm=False, tied=True, frequencies=None):
    def linear(x, name, units):
        return x @ w(f"{name}.weight", units, x.shape[-1]).T

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w(f"{name}.weight", x.shape[-1])

    def project(x, name, heads, rotated=True):
        y = (w.dense if qkv_bias else linear)(x, f"{name}_proj", heads * width).reshape(*x.shape[:2], heads, width)
        if not rotated:
            return y
        y = norm(y, f"{name}_norm") if qk_norm else y
        speeds = 100 ** (-np.arange(0, width, 2) / width) if frequencies is None else frequencies
        turned = (y[..., : width // 2] + 1j * y[..., width // 2 :]) * np.exp(
            1j * np.arange(x.shape[1])[:, None, None] * speeds
        )
        return np.concatenate([turned.real, turned.imag], -1)

    table = w("model.embed_tokens.weight", 259, 32)
    x = table[input_ids]
    for layer in ("model.layers.0", "model.layers.1"):
        y, name = norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn"
        q, k, v = project(y, f"{name}.q", 4), project(y, f"{name}.k", 2), project(y, f"{name}.v", 2, rotated=False)
        x = x + linear(causal_attention(q, k, v, attention_mask), f"{name}.o_proj", 32)
        y = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(y, f"{layer}.mlp.gate_proj", 64), linear(y, f"{layer}.mlp.up_proj", 64)
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj", 32)
    x = norm(x, "model.norm")
    return {"logits": x @ table.T if tied else linear(x, "lm_head", 259), "last_hidden_state": x}


def qwen2(w, input_ids, attention_mask):
    return llama(w, input_ids, attention_mask, qkv_bias=True)


def qwen3(w, input_ids, attention_mask):
    return llama(w, input_ids, attention_mask, width=16, qk_norm=True, tied=False)


def gpt2(w, input_ids, attention_mask, base="transformer."):
    def dense(x, name, units):
        return x @ w(f"{name}.weight", x.shape[-1], units) + w(f"{name}.bias", units)

    table = w(f"{base}wte.weight", 259, 32)
    x = table[input_ids] + w(f"{base}wpe.weight", 256, 32)[: input_ids.shape[1]]
    for layer in (f"{base}h.0", f"{base}h.1"):
        qkv = dense(w.norm(x, f"{layer}.ln_1", 1e-5), f"{layer}.attn.c_attn", 96).reshape(*x.shape[:2], 12, 8)
        x = x + dense(causal_attention(*np.split(qkv, 3, 2), attention_mask), f"{layer}.attn.c_proj", 32)
        y = dense(w.norm(x, f"{layer}.ln_2", 1e-5), f"{layer}.mlp.c_fc", 128)
        y = y * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3))) / 2
        x = x + dense(y, f"{layer}.mlp.c_proj", 32)
    x = w.norm(x, f"{base}ln_f", 1e-5)
    return {"logits": x @ table.T, "last_hidden_state": x}


LANGUAGE_MODELS = {formula.__name__: formula for formula in (llama, qwen2, qwen3, gpt2)}
FORMULAS = {formula.__name__: formula for formula in (bert, roberta, distilbert, vit, dinov2, resnet, timm)}


def batch_for(family):
    """Inputs for a family. Its texts have different lengths."""
    rng = np.random.default_rng(0)
    if family in LANGUAGE_MODELS:  # whole, padded on the right, and padded on the left
        mask = np.array([[1] * 6, [1] * 2 + [0] * 4, [0] * 2 + [1] * 4])
        return {"input_ids": mask * rng.integers(3, 259, mask.shape), "attention_mask": mask}
    if "bert" not in family:
        return {"pixel_values": rng.normal(size=(3, 3, 8, 8))}
    mask = (np.arange(6) < np.array([[6], [2], [4]])).astype(int)
    ids = np.where(mask, rng.integers(2, len(WORDS), mask.shape), CONFIGS[family].get("pad_token_id", 0))
    batch = {"input_ids": ids, "attention_mask": mask}
    return batch | {"token_type_ids": mask * (np.arange(6) > 2)} if family == "bert" else batch


def write(family, folder, **settings):
    """Save a checkpoint, with a tokenizer or an image processor, and return its `Weights`."""
    folder.mkdir(parents=True, exist_ok=True)
    (FORMULAS | LANGUAGE_MODELS)[family](weights := Weights(), **batch_for(family))
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIGS[family] | settings))
    if "bert" in family:
        write_tokenizer(folder / "tokenizer.json")
    elif family in LANGUAGE_MODELS:
        write_chat_tokenizer(folder)
    elif family != "timm":
        (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    return weights


def write_chat_tokenizer(folder):
    """A token for each byte, and ChatML's template."""
    import tokenizers

    tokens = SPECIAL_TOKENS + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL_TOKENS, strict=True))
    settings |= {"chat_template": CHAT_TEMPLATE, "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_tokenizer(path):
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.save(str(path))
