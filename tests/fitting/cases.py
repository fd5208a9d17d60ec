"""Quiet fits."""

from tests.cases import KEY


def try_fit(kernel, *args, key=KEY, **options):
    return kernel.fit(key, *args, progress_bar=False, **options)


def fit(kernel, *args, **options):
    result = try_fit(kernel, *args, **options)
    assert result.converged
    return result


def draws_of(kernel, result):
    return kernel.guide.sample_posterior(KEY, result.params, sample_shape=(8000,))
