"""The public fit of symmetric whitening."""

from typing import cast

from jaxtyping import Array, ArrayLike

from jaxunsup._engine.data.arguments import as_number
from jaxunsup._engine.data.inputs import Data, as_rows
from jaxunsup._engine.memory import check_memory
from jaxunsup._engine.result import Fit
from jaxunsup._engine.solvers import driver
from jaxunsup._engine.solvers.driver import Options
from jaxunsup.zca._model import ZCA
from jaxunsup.zca._params import Params

# A fit holds at least the covariance, its axes, `whitening` and `coloring`.
_MATRIX_COUNT = 4


def fit(
    x: Data, *, eps: ArrayLike | None = None, sample_weight: Data | None = None
) -> Fit[Params]:
    """Compute the symmetric whitening matrix (C + eps I)^(-1/2) for the covariance C.

    Args:
        x: The data, of shape `(n, d)`. It may have more columns than rows.
        eps: A variance, in the units of the data, that is added along every direction. It
            limits the amplification of any direction to `1 / sqrt(eps)`. With the default
            of 0, directions in which the data is constant are mapped to 0.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        A `Fit` whose `params` have `mean` of shape `(d,)`, and `whitening` and `coloring`
        of shape `(d, d)`.

    Raises:
        ValueError: If an argument is invalid, a row of positive weight contains NaN or inf,
            or the d x d matrices would not fit in memory.

    Examples:
        >>> x = np.array([[-4.0, 0], [4, 0], [0, -2], [0, 2]])
        >>> print(np.diag(zca.fit(x, eps=8.0).params.whitening).round(2))
        [0.25 0.32]

    References:
        Bell and Sejnowski (1997). The "independent components" of natural scenes are edge
        filters.

        Kessy, Lewin and Strimmer (2018). Optimal whitening and decorrelation.
    """
    rows = as_rows(x, sample_weight)
    check_memory(
        _MATRIX_COUNT * rows.d**2,
        rows.dtype,
        f"Whitening {rows.d:,} columns, with d x d matrices,",
        "Use pca.fit(x, k) and pca.transform(params, x, whiten=True) instead. If the "
        "samples are the columns of x, transpose it.",
    )
    model = ZCA(cast(Array, as_number("eps", eps, 0, rows.dtype)))
    return driver.fit(model, None, rows, min(rows.n, rows.d), Options())
