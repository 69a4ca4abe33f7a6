"""scikit-learn's estimators as references for normserve's own fits."""

import numpy as np
from sklearn.preprocessing import QuantileTransformer


class LinearQuantileTransformer(QuantileTransformer):
    """Fits by NumPy's linear rule, as normserve does and as scikit-learn did before 1.10."""

    def fit(self, X, y=None):  # noqa: N803
        super().fit(X)
        self.quantiles_ = np.nanpercentile(X, self.references_ * 100, axis=0)
        return self
