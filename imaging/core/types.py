"""Array types."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]  # of any numeric dtype, since OpenCV's stubs do not preserve one
type BoolMask = NDArray[np.bool_]
