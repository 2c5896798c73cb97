"""Random programs of the moves and operators that hybrid models are made of."""

from math import prod

import numpy as np
from graphs import graph

_PRIMES = (2, 3, 5, 7)


class Program:
    """Every tensor is (batch, *shape), and `shape` is what the methods see and return."""

    def __init__(self, random):
        self.random, self.lines, self.constants = random, [], {}
        self.history = []

    def emit(self, op, *inputs, outputs=1, **attributes):
        names = []
        for value in inputs:
            if not isinstance(value, str):
                self.constants[name := f"c{len(self.constants)}"] = value
                value = name
            names.append(value)
        made = [f"t{len(self.lines)}x{index}" for index in range(outputs)]
        listed = ", ".join(f"{k}={v!r}".replace("'", '"') for k, v in attributes.items())
        self.lines.append(
            f"{', '.join(made)} = {op}{f'<{listed}>' * bool(listed)}({', '.join(names)})"
        )
        return made[0] if outputs == 1 else made

    def weights(self, *shape):
        fan = prod(shape[1:]) if len(shape) == 4 else shape[0] if len(shape) == 2 else 1
        return np.random.default_rng(self.random.randrange(999)).normal(size=shape) / fan**0.5

    def axis(self, shape):
        return self.random.randrange(len(shape))

    def to(self, x, shape):
        return self.emit("Reshape", x, [-1, *shape]), list(shape)

    def reshape(self, x, shape, rank=None):
        left, sizes = prod(shape), [1] * (rank or self.random.randint(1, 6))
        for prime in _PRIMES:
            while left % prime == 0:
                sizes[self.axis(sizes)] *= prime
                left //= prime
        sizes[0] *= left
        return self.to(x, sizes)

    def transpose(self, x, shape):
        perm = self.random.sample(range(len(shape)), len(shape))
        return self.emit("Transpose", x, perm=[0, *(p + 1 for p in perm)]), [shape[p] for p in perm]

    def activation(self, x, shape):
        if self.random.random() < 0.3:
            return self.emit("Mul", x, self.emit("Sigmoid", x)), shape
        return self.emit(self.random.choice(["Gelu", "Tanh", "LeakyRelu"]), x), shape

    def affine(self, x, shape):
        sizes = [n if self.random.random() < 0.3 else 1 for n in shape[self.axis(shape) :]]
        coefficients = np.abs(self.weights(prod(sizes))).reshape(sizes) + 0.5
        return self.emit(self.random.choice(["Mul", "Add", "Sub", "Div"]), x, coefficients), shape

    def linear(self, x, shape):
        width = self.random.choice([shape[-1], 4, 6, 12]) if prod(shape[:-1]) < 300 else shape[-1]
        x = self.emit("MatMul", x, self.weights(shape[-1], width))
        return self.emit("Add", x, self.weights(width)), [*shape[:-1], width]

    def norm(self, x, shape):
        tail = shape[-self.random.choice([1, 1, len(shape)]) :]
        if prod(tail) < 6:
            return x, shape
        scale, bias = (self.weights(prod(tail)).reshape(tail) for _ in range(2))
        return self.emit("LayerNormalization", x, scale, bias, axis=-len(tail), epsilon=0.01), shape

    def softmax(self, x, shape):
        axis = self.axis(shape)
        return self.emit("Softmax", x, axis=axis + 1) if shape[axis] > 1 else x, shape

    def gate(self, x, shape):
        axes = sorted({self.axis(shape) + 1 for _ in range(2)})
        pooled = self.emit(self.random.choice(["ReduceMean", "ReduceMax"]), x, axes)
        return self.emit("Mul", x, self.emit("Sigmoid", pooled)), shape

    def residual(self, x, shape):
        other = self.random.choice([v for v, own in self.history if prod(own) == prod(shape)])
        return self.emit("Add", self.to(other, shape)[0], x), shape

    def roll(self, x, shape):
        axis = self.axis(shape)
        if shape[axis] == 1:
            return x, shape
        cut = self.random.randrange(1, shape[axis])
        first, second = self.emit("Split", x, [cut, shape[axis] - cut], axis=axis + 1, outputs=2)
        return self.emit("Concat", second, self.affine(first, [1])[0], axis=axis + 1), shape

    def select(self, x, shape):
        axis = self.axis(shape)
        if prod(shape) < 24 * shape[axis]:
            return x, shape
        if self.random.random() < 0.3 and len(shape) > 1:
            index = self.random.randrange(-shape[axis], shape[axis])
            return self.emit("Gather", x, np.int64(index), axis=axis + 1), shape[:axis] + shape[
                axis + 1 :
            ]
        start, step = self.random.randrange(shape[axis]), self.random.choice([1, 1, 2])
        kept = len(range(start, shape[axis], step))
        x = self.emit("Slice", x, [start], [shape[axis]], [axis + 1], [step])
        return x, [*shape[:axis], kept, *shape[axis + 1 :]]

    def pad(self, x, shape):
        axis, pads = self.axis(shape), [0] * (2 * len(shape) + 2)
        if prod(shape) > 600:
            return x, shape
        pads[axis + 1 + self.random.choice([0, len(shape) + 1])] = 1
        x = self.emit("Pad", x, pads, mode=self.random.choice(["constant", "edge"]))
        return x, [n + (index == axis) for index, n in enumerate(shape)]

    def on_feature_map(self, x, shape):
        if len(shape) != 3:
            x, shape = self.reshape(x, shape, 3)
        channels, height, width = shape
        kind = self.random.choice(["1x1", "depthwise", "patch", "pool", "resize"])
        if kind == "depthwise":
            weights = self.weights(channels, 1, 3, 3)
            return self.emit("Conv", x, weights, group=channels, pads=[1] * 4), shape
        if kind == "resize" and prod(shape) < 400:
            x = self.emit("Resize", x, "", np.array([1.0, 1, 2, 2]), mode="linear")
            return x, [channels, 2 * height, 2 * width]
        if kind == "1x1" or height % 2 or width % 2:
            weights = self.weights(channels, channels, 1, 1)
            return self.emit("Conv", x, weights, self.weights(channels)), shape
        halved = [channels, height // 2, width // 2]
        if kind == "patch":
            return self.emit(
                "Conv", x, self.weights(channels, channels, 2, 2), strides=[2, 2]
            ), halved
        pool = self.random.choice(["MaxPool", "AveragePool"])
        return self.emit(pool, x, kernel_shape=[2, 2], strides=[2, 2]), halved

    def attention(self, x, shape):
        if len(shape) < 2 or len(shape) > 4 or prod(shape[:-1]) > 200:
            return x, shape
        *lead, tokens, width = shape
        heads, size, rank = self.random.choice([1, 2]), 4, len(shape) + 2
        if heads == tokens:  # OpenVINO can fuse this wrongly; an export's verification sees that
            heads += 1
        joint = self.emit(
            "Add",
            self.emit("MatMul", x, self.weights(width, 3 * heads * size)),
            self.weights(3 * heads * size),
        )
        parts = self.emit("Split", joint, axis=-1, num_outputs=3, outputs=3)
        swap = [*range(rank - 3), rank - 2, rank - 3, rank - 1]
        q, k, v = (
            self.emit("Transpose", self.to(part, [*lead, tokens, heads, size])[0], perm=swap)
            for part in parts
        )
        k = self.emit("Transpose", k, perm=[*range(rank - 2), rank - 1, rank - 2])
        scores = self.emit("Mul", self.emit("MatMul", q, k), np.float32(0.5))
        scores = self.emit("Add", scores, self.weights(heads, tokens, tokens))
        mixed = self.emit(
            "Transpose", self.emit("MatMul", self.emit("Softmax", scores), v), perm=swap
        )
        return self.linear(*self.to(mixed, [*lead, tokens, heads * size]))


_STEPS = [
    *("reshape", "reshape", "transpose", "transpose", "activation", "affine", "affine", "linear"),
    *(
        "norm",
        "softmax",
        "gate",
        "residual",
        "roll",
        "select",
        "pad",
        "on_feature_map",
        "attention",
    ),
]


def random_graph(random):
    program, batch = Program(random), random.choice([1, 2, "batch"])
    x, shape = "x", random.choice([[8, 4, 6], [4, 4, 12], [8, 2, 2, 6]])
    signature = f"(float[{batch},{','.join(map(str, shape))}] x)"
    for _ in range(random.randint(3, 14)):
        program.history.append((x, shape))
        x, shape = getattr(program, random.choice(_STEPS))(x, shape)
    program.lines.append(f"y = Reshape({x}, flat)")
    body = "\n".join(program.lines)
    text = f"{signature} => (float[{batch},{prod(shape)}] y) {{ {body} }}"
    return graph(text, flat=[-1, prod(shape)], **program.constants)
