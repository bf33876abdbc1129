"""Random array expressions, and NumPy's and SciPy's reading of the same text."""

import numpy as np
from scipy import ndimage

periodic, reflect, symmetric = "wrap", "reflect", "symmetric"  # As numpy.pad calls them.
_NDIMAGE = {periodic: "wrap", reflect: "mirror", symmetric: "reflect"}
SHAPES = [(), (1,), (3,), (5,), (3, 5), (5, 3), (5, 5), (3, 1), (1, 5), (3, 3)]


def _padded(x, widths, edges):
    for axis, width in enumerate(widths):
        ends = edges * 2 if len(edges) == 1 else edges[2 * axis : 2 * axis + 2]
        parts = []
        for edge, side in zip(ends, (range(width), range(-width, 0)), strict=True):
            pad = [(width, width) if i == axis else (0, 0) for i in range(x.ndim)]
            whole = np.pad(x, pad, edge if isinstance(edge, str) else "empty").take(side, axis)
            if not isinstance(edge, str):
                whole[...] = np.expand_dims(edge, axis) if np.ndim(edge) else edge
            parts.append(whole)
        x = np.concatenate([parts[0], x, parts[1]], axis)
    return x


def _filtered(apply, x, widths, edges):
    """With one edge, SciPy makes the points beyond it. With several, numpy.pad does."""
    if len(edges) == 1 and not np.ndim(edge := edges[0]):
        if isinstance(edge, str):
            return apply(x, mode=_NDIMAGE[edge])
        return apply(x, mode="constant", cval=float(edge))
    inside = tuple(slice(width, width + length) for width, length in zip(widths, x.shape, strict=True))
    return apply(_padded(x, widths, edges))[inside]


def conv(x, w, *edges):
    return _filtered(lambda x, **how: ndimage.correlate(x, w, **how), x, [n // 2 for n in w.shape], edges)


def laplacian(x, *edges):
    if x.ndim == 1 or len(edges) == 1:
        return _filtered(ndimage.laplace, x, [1] * x.ndim, edges)
    padded = [_padded(x, [1], edges[:2]), _padded(x.T, [1], edges[2:])]
    return np.diff(padded[0], 2, 0) + np.diff(padded[1], 2, 0).T


NUMPY = {
    **{name: getattr(np, name) for name in ("sin", "tanh", "sqrt", "abs", "where", "sum", "mean", "roll")},
    **{name: getattr(np, name) for name in ("matmul", "interp", "linspace", "transpose")},
    "arange": lambda count: np.arange(float(count)),
    "min": lambda *xs: np.minimum(*xs) if len(xs) > 1 else np.min(*xs),
    "max": lambda *xs: np.maximum(*xs) if len(xs) > 1 else np.max(*xs),
    "concat": lambda *xs: np.concatenate([np.atleast_1d(x) for x in xs]),
    "bincount": np.bincount,
    "conv": conv,
    "laplacian": laplacian,
    "periodic": periodic,
    "reflect": reflect,
    "symmetric": symmetric,
    "array": np.array,
}


def in_numpy(text, values):
    return np.asarray(eval(text.replace("{", "array([").replace("}", "])"), NUMPY | values), float)


def in_ours(text):
    """A list is written in braces here, to tell it from an index."""
    return text.replace("{", "[").replace("}", "]")


def name_of(kind, shape):
    return kind + "_".join(map(str, shape))


class Texts:
    """`u` names differ between rows, and `p` names do not."""

    def __init__(self, rng, shapes=SHAPES):
        self.rng, self.shapes = rng, shapes

    def of(self, shape, depth):
        if depth == 0:
            return self.leaf(shape)
        forms = [self.elementwise, self.elementwise, self.selection, self.reduction]
        forms += [self.product, self.stencil, self.stencil, self.rearranged] if shape else []
        return self.rng.choice(forms)(
            shape, lambda shape: self.of(shape, self.rng.randrange(depth) or depth - 1)
        )

    def leaf(self, shape):
        if shape in self.shapes and self.rng.random() < 0.85:
            return name_of(self.rng.choice("uup"), shape)
        table = self.table(shape)
        return table if self.rng.random() < 0.5 else f"({table}*u)"

    def table(self, shape, density=1):
        if not shape:
            return f"({self.rng.uniform(-2, 2) * (self.rng.random() < density):.3f})"
        return "{" + ", ".join(self.table(shape[1:], density) for _ in range(shape[0])) + "}"

    def positions(self, count, low, high):
        return "{" + ", ".join(str(self.rng.randrange(low, high)) for _ in range(count)) + "}"

    def elementwise(self, shape, of):
        rng = self.rng
        smaller = tuple(rng.choice([1, n]) for n in shape[rng.randint(0, len(shape)) :])
        a, b = rng.sample([of(shape), of(smaller)], 2)
        return rng.choice(
            [
                *(f"({a} {op} {b})" for op in "+-*"),
                f"({a}/(1 + abs({b})))",
                f"{rng.choice(['min', 'max'])}(sin({a}) + 0.0123, tanh({b}))",
                f"where({a} > 0.123, sqrt(abs({a}) + 0.1), {b})",
                f"(({a} < 0.321)*{b})",
                f"interp({a} + {b}, {{-1.01, -0.23, 0.51, 1.47, 2.03}}, {of((5,))})",
            ]
        )

    def selection(self, shape, of):
        rng, source, index = self.rng, [], []
        for length in shape:
            if length == 1 and rng.random() < 0.5:
                index.append("None")
                continue
            size, step = rng.randint(0, 2), rng.choice([1, 1, 2, -1, -2])
            source.append(size + 1 + abs(step) * (length - 1))
            index.append(f"{size}::{step}" if step > 0 else f"{-1 - size}::{step}")
            if step == 1 and size and rng.random() < 0.5:
                index[-1] = f":-{size}"
        if len(shape) == 1 and rng.random() < 0.4:
            source = rng.choice([[5], [3, 5]])
            index = [self.positions(shape[0], -n, n) for n in source]
        elif not source or (len(source) == 1 and rng.random() < 0.5):
            index.insert(0, str(rng.randrange(-3, 3)))
            source.insert(0, 3)
        return f"{of(tuple(source))}[{', '.join(index)}]"

    def reduction(self, shape, of):
        rng = self.rng
        if not shape:
            whole = f"{rng.choice(['sum', 'mean', 'min', 'max'])}({of(rng.choice(SHAPES[1:]))})"
            return rng.choice([whole, whole, f"matmul({of((5,))}, {of((5,))})"])
        if len(shape) == 2:
            return f"transpose({of(shape[::-1])})"
        axis = rng.randrange(-2, 2)
        along = f"{rng.choice(['sum', 'mean'])}({of((3, *shape) if axis % 2 == 0 else (*shape, 3))}, {axis})"
        return rng.choice(
            [along, along, f"bincount({self.positions(5, 0, shape[0])}, {of((5,))}, {shape[0]})"]
        )

    def product(self, shape, of):
        split = 1 if len(shape) == 2 else self.rng.randrange(2)
        sides = [(*shape[:split], 5), (5, *shape[split:])]
        sparse = [len(side) == 2 and self.rng.random() < 0.4 for side in sides]
        a, b = (self.table(side, 0.2) if thin else of(side) for side, thin in zip(sides, sparse, strict=True))
        return f"matmul({a}, {b})"

    def stencil(self, shape, of):
        rng = self.rng
        if min(shape) < 3:
            return self.rearranged(shape, of)
        is_conv, edges = rng.random() < 0.5, []
        for axis in range(len(shape)):
            along = shape[1 - axis : 2 - axis] if len(shape) == 2 and not is_conv else ()
            ends = [rng.choice(["reflect", "symmetric", "0", of(()), of(along)]) for _ in range(2)]
            edges += ["periodic"] * 2 if rng.random() < 0.3 else ends
        if rng.random() < 0.5:
            edges = [rng.choice(["periodic", "reflect", "symmetric", of(())])]
        stencil = [of(tuple(rng.choice([1, 3, 3, 5]) for _ in shape))] * is_conv
        return f"{'conv' if is_conv else 'laplacian'}({', '.join([of(shape), *stencil, *edges])})"

    def rearranged(self, shape, of):
        rng, (length, *rest) = self.rng, shape
        forms = [f"roll({of(shape)}, {rng.randint(-7, 7)}, {rng.randrange(-len(shape), len(shape))})"]
        if length > 1:
            first = rng.randrange(1, length)
            forms.append(f"concat({of((first, *rest))}, {of((length - first, *rest))})")
        if length <= 3:
            forms.append("{" + ", ".join(of(tuple(rest)) for _ in range(length)) + "}")
        if not rest:
            forms.append(f"(linspace({of(())}, {of(())}, {length}) + arange({length}))")
        return rng.choice(forms)
