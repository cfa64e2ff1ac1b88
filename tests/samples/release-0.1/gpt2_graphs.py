"""GPT-2 as two QNN graphs, for generate_text.py. The weights are only named here, by their keys in the checkpoint."""

import json
from pathlib import Path

import numpy as np

import qnn_exec as qe

HIDDEN_BY_MASK = -1e4


class Gpt2:
    def __init__(self, config_path: str, length: int) -> None:
        config = json.loads(Path(config_path).read_text())
        self.width, self.heads, self.layers = config["n_embd"], config["n_head"], config["n_layer"]
        self.vocabulary, self.positions, self.length = config["vocab_size"], config["n_positions"], length
        self.cache_names = [f"{kind}{layer}" for layer in range(self.layers) for kind in "kv"]
        self.cache_shape = (length, self.heads, self.width // self.heads)

    def prefill(self, count: int) -> qe.GraphBuilder:
        """Reads `count` tokens, and writes the whole cache, padded with zeros."""
        self.b = b = qe.GraphBuilder("prefill")
        padding = b.constant("padding", np.zeros((self.length - count, *self.cache_shape[1:]), np.float16))

        def remember(name: str, rows: qe.Value) -> qe.Value:
            b.output(b.op("Concat", [rows, padding], self.cache_shape, name=name, params={"axis": 0}))
            return rows

        causal = b.constant("mask", np.triu(np.full((1, count, count), HIDDEN_BY_MASK, np.float16), 1))
        return self._transformer(b.constant("position", np.arange(count, dtype=np.int32)), causal, remember)

    def decode(self) -> qe.GraphBuilder:
        """Reads one token and the cache, and writes one slot."""
        self.b = b = qe.GraphBuilder("decode")
        position = b.input("position", (1,), "int32")

        def remember(name: str, row: qe.Value) -> qe.Value:
            b.output(b.op("Reshape", [row], row.shape, name=f"new_{name}"))
            cache = b.input(name, self.cache_shape, "float16")
            return b.op("Concat", [cache, row], (self.length + 1, *row.shape[1:]), params={"axis": 0})

        # Row p lets a token see the slots before p, and itself in the last column.
        masks = np.triu(np.full((self.length, self.length + 1), HIDDEN_BY_MASK, np.float16))
        masks[:, -1] = 0
        return self._transformer(position, self._rows(b.constant("masks", masks), position), remember)

    def _transformer(self, position: qe.Value, mask: qe.Value, remember) -> qe.GraphBuilder:
        b, count = self.b, position.shape[0]
        embeddings = self._weight("wte.weight", self.vocabulary, self.width)
        x = self._rows(embeddings, b.input("tokens", (count,), "int32"))
        x = self._add(x, self._rows(self._weight("wpe.weight", self.positions, self.width), position))
        for layer in range(self.layers):
            x = self._add(x, self._attention(self._norm(x, f"h.{layer}.ln_1"), layer, mask, remember))
            wide = self._linear(self._norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc", 4 * self.width)
            x = self._add(x, self._linear(b.op("Gelu", [wide], wide.shape), f"h.{layer}.mlp.c_proj", self.width))
        last = self._norm(self._rows(x, b.constant("last", [count - 1])), "ln_f")
        b.output(
            b.op("MatMul", [last, embeddings], (1, self.vocabulary), name="logits", params={"transpose_in1": True})
        )
        return b

    def _attention(self, x: qe.Value, layer: int, mask: qe.Value, remember) -> qe.Value:
        b, count, depth = self.b, x.shape[0], self.cache_shape[2]
        fused = self._linear(x, f"h.{layer}.attn.c_attn", 3 * self.width)
        fused = b.op("Reshape", [fused], (count, 3 * self.heads, depth))
        thirds = {"axis": 1, "split_index": [self.heads, 2 * self.heads]}
        q, k, v = b.op("Split", [fused], outputs=[{"shape": (count, self.heads, depth)}] * 3, params=thirds)
        k, v = self._permute(remember(f"k{layer}", k), 1, 2, 0), self._permute(remember(f"v{layer}", v), 1, 0, 2)
        q = b.op("ElementWiseMultiply", [q, b.constant(f"scale{layer}", [depth**-0.5], dtype="float16")], q.shape)
        scores = self._add(b.op("MatMul", [self._permute(q, 1, 0, 2), k], (self.heads, count, k.shape[2])), mask)
        mixed = b.op("MatMul", [b.op("Softmax", [scores], scores.shape), v], (self.heads, count, depth))
        merged = b.op("Reshape", [self._permute(mixed, 1, 0, 2)], x.shape)
        return self._linear(merged, f"h.{layer}.attn.c_proj", self.width)

    def _weight(self, key: str, *shape: int) -> qe.Value:
        return self.b.constant(f"transformer.{key}", shape=shape, dtype="float16")

    def _linear(self, x: qe.Value, key: str, width: int) -> qe.Value:
        product = self.b.op("MatMul", [x, self._weight(f"{key}.weight", x.shape[1], width)], (x.shape[0], width))
        return self._add(product, self._weight(f"{key}.bias", width))

    def _norm(self, x: qe.Value, key: str) -> qe.Value:
        gain, bias = self._weight(f"{key}.weight", self.width), self._weight(f"{key}.bias", self.width)
        return self.b.op("LayerNorm", [x, gain, bias], x.shape, params={"epsilon": 1e-5, "axes": [1]})

    def _add(self, x: qe.Value, y: qe.Value) -> qe.Value:
        return self.b.op("ElementWiseAdd", [x, y], x.shape)

    def _rows(self, table: qe.Value, indices: qe.Value) -> qe.Value:
        return self.b.op("Gather", [table, indices], (*indices.shape, table.shape[1]), params={"axis": 0})

    def _permute(self, x: qe.Value, *order: int) -> qe.Value:
        return self.b.op("Transpose", [x], [x.shape[axis] for axis in order], params={"perm": order})
