"""A model's arguments as the user holds them, and what may be wrong with them."""

import contextlib
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from numpyro.primitives import Messenger

from numpyro_yoaso.core.layout import Args, Kwargs
from numpyro_yoaso.core.options import signature_of

# NumPyro has one stack of handlers for all threads, so they take turns.
_HANDLER_STACK = threading.RLock()
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or".split()  # noqa: SIM905
_COMPARISONS = "lt le gt ge eq ne".split()  # noqa: SIM905


def is_array(value: object) -> bool:
    """Whether `value` is a NumPy or JAX array of numbers."""
    is_numpy = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    return is_numpy or isinstance(value, jax.Array)


def is_float_array(value: Any) -> bool:
    return is_array(value) and jnp.issubdtype(value.dtype, jnp.floating)


def is_table(value: object) -> bool:
    return isinstance(value, pd.Series | pd.DataFrame)


def numbers_of(value: Any) -> Any:
    """A pandas object's values as an array. Anything else stays as it is."""
    if not is_table(value):
        return value
    array = np.asarray(value)
    # Columns of mixed or nullable types come out as objects.
    return value.astype(float).to_numpy() if array.dtype == object else array


class _Array(np.ndarray):
    """A NumPy array that also combines with latents, and takes them as indices."""

    def __getitem__(self, key: Any) -> Any:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(key)):
            return jnp.asarray(self)[key]
        return super().__getitem__(key)

    def __array_ufunc__(  # type: ignore[override]
        self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any
    ) -> Any:
        def plain(values: Args) -> Args:
            return tuple(np.asarray(v) if isinstance(v, _Array) else v for v in values)

        # NumPyro's constraints hand NumPy data to NumPy, along with bounds that are latent.
        if method == "__call__" and any(isinstance(v, jax.core.Tracer) for v in inputs):
            return getattr(jnp, ufunc.__name__)(*plain(inputs))
        if "out" in options:
            options["out"] = plain(options["out"])
        return adapt(getattr(ufunc, method)(*plain(inputs), **options))

    @property
    def at(self) -> Any:
        return jnp.asarray(self).at


def _meets_jax(cls: Any) -> Any:
    """Let a pandas class act as its array where pandas gives up: beside a JAX array."""

    def add(name: str, operation: Callable) -> None:
        def method(self: Any, other: Any) -> Any:
            if isinstance(other, jax.Array):
                return operation(jnp.asarray(numbers_of(self)), other)
            return getattr(super(cls, self), name)(other)

        setattr(cls, name, method)

    for name in _OPERATORS + _COMPARISONS:
        operation = getattr(operator, f"__{name}__")
        add(f"__{name}__", operation)
        if name in _OPERATORS:
            add(f"__r{name}__", lambda a, b, operation=operation: operation(b, a))
    cls.__jax_array__ = lambda self: jnp.asarray(numbers_of(self))
    cls.to_numpy = lambda self, *a, **k: super(cls, self).to_numpy(*a, **k).view(_Array)
    cls.values = property(lambda self: adapt(super(cls, self).values))
    # JAX's compiled functions, such as jnp.exp, take pytrees and nothing else that is foreign.
    jax.tree_util.register_pytree_node(
        cls, lambda self: ([numbers_of(self)], None), lambda _, leaves: leaves[0]
    )
    return cls


@_meets_jax
class _Series(pd.Series):
    _constructor = property(lambda _: _Series)
    _constructor_expanddim = property(lambda _: _Frame)

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if any(part is None or isinstance(part, jax.Array) for part in parts):
            return numbers_of(self).view(_Array)[key]
        return super().__getitem__(key)


@_meets_jax
class _Frame(pd.DataFrame):
    _constructor = property(lambda _: _Frame)
    _constructor_sliced = property(lambda _: _Series)


def adapt(value: Any) -> Any:
    if type(value) in (pd.Series, pd.DataFrame):
        return (_Series if value.ndim == 1 else _Frame)(value, copy=False).__finalize__(value)
    return value.view(_Array) if type(value) is np.ndarray else value


def adapt_arguments(model: Callable, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Views of the NumPy and pandas arguments that mean the same, and also combine with latents."""
    for name, value in named_leaves(model, args, kwargs).items():
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError(
                f"Argument {name} is a masked array, and JAX ignores its mask. Pass the values and "
                "the mask apart, and use numpyro.handlers.mask."
            )
    return map_arguments(adapt, (args, kwargs))


def _is_whole(value: object) -> bool:
    return is_table(value) or type(value) is dict


def map_arguments(fn: Callable[[Any], Any], arguments: Any) -> Any:
    """JAX would sort a dict's keys, which may have no order, or one that the model relies on."""

    def apply(value: Any) -> Any:
        if type(value) is dict:
            return {key: map_arguments(fn, item) for key, item in value.items()}
        return fn(value)

    return jax.tree.map(apply, arguments, is_leaf=_is_whole)


def named_leaves(model: Callable, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    """Every value among the arguments, by the name that the model gives it."""
    while isinstance(model, Messenger):
        model = model.fn
    positional = [
        name
        for name, parameter in signature_of(model).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    names = [positional[i] if i < len(positional) else f"args[{i}]" for i in range(len(args))]
    pairs = [*zip(names, args, strict=True), *kwargs.items()]
    return {path: leaf for name, value in pairs for path, leaf in _leaves(name, value)}


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    for path, leaf in jax.tree.leaves_with_path(value, is_leaf=_is_whole):
        here = name + jax.tree_util.keystr(path)
        if type(leaf) is dict:
            for key, item in leaf.items():
                yield from _leaves(f"{here}[{key!r}]", item)
        else:
            yield here, leaf


def named_arrays(model: Callable, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    """The numeric arrays among the arguments, and the numeric columns of their tables."""
    found: dict[str, Any] = {}
    for name, value in named_leaves(model, args, kwargs).items():
        if isinstance(value, pd.DataFrame):
            found |= {f"{name}[{label!r}]": np.asarray(column) for label, column in value.items()}
        else:
            found[name] = np.asarray(value) if is_table(value) else value
    return {name: value for name, value in found.items() if is_array(value)}


def named_categoricals(model: Callable, args: Args, kwargs: Kwargs) -> dict[str, pd.Categorical]:
    """The same for those that are categorical."""
    found = named_leaves(model, args, kwargs)
    for name, frame in [*found.items()]:
        if isinstance(frame, pd.DataFrame):
            found |= {f"{name}[{label!r}]": column for label, column in frame.items()}
    return {
        name: pd.Categorical(value)
        for name, value in found.items()
        if isinstance(getattr(value, "dtype", None), pd.CategoricalDtype)
    }


def is_among(integers: np.ndarray, constants: list[jax.Array]) -> bool:
    """Whether they reached a trace that has these constants."""
    alike = (
        c for c in constants if c.size == integers.size and jnp.issubdtype(c.dtype, np.integer)
    )
    return any(np.array_equal(np.ravel(constant), integers.ravel()) for constant in alike)


def array_shapes(model: Callable, args: Args, kwargs: Kwargs) -> dict[str, tuple[int, ...]]:
    """The shape of every array among the arguments, by the name that the model gives it."""
    return {
        name: tuple(np.shape(leaf))
        for name, leaf in named_leaves(model, args, kwargs).items()
        if is_array(leaf) or is_table(leaf)
    }


@contextlib.contextmanager
def model_call(model: Callable, args: Args, kwargs: Kwargs) -> Iterator[None]:
    """Wraps a public call that runs the model. An error learns which arguments are from pandas."""
    try:
        with _HANDLER_STACK:
            yield
    except (
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        pd.errors.InvalidIndexError,
    ) as error:
        leaves = named_leaves(model, args, kwargs)
        for name, table in ((name, leaf) for name, leaf in leaves.items() if is_table(leaf)):
            error.add_note(
                f"Argument {name} is a pandas {'Series' if table.ndim == 1 else 'DataFrame'}, and "
                f"keeps pandas' meaning. Where the model needs an array, as to index a latent, use "
                f"{name}{'' if table.ndim == 1 else '[column]'}.to_numpy()."
            )
            try:
                numbers_of(table.astype(object))
            except TypeError, ValueError:
                error.add_note(
                    f"Argument {name} holds values that are not numbers. For labels, pass their "
                    "codes: pandas.factorize(column)[0]."
                )
        raise


def check_integers(model: Callable, args: Args, kwargs: Kwargs, constants: list[jax.Array]) -> None:
    """Refuse integers that reached JAX, among a trace's `constants`, only by wrapping around."""
    for name, value in named_arrays(model, args, kwargs).items():
        if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.size:
            limits = np.iinfo(jax.dtypes.canonicalize_dtype(value.dtype))
            if limits.min <= value.min() and value.max() <= limits.max:
                continue
            if is_among(value.astype(limits.dtype), constants):
                raise ValueError(
                    f"Argument {name} holds integers that overflow {limits.dtype}. Convert it to "
                    "float, or call numpyro.enable_x64()."
                )
