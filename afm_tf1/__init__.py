"""The Attentional Factorization Machine as a TF1-style graph."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from afm_tf1.early_stopping import EarlyStopping
    from afm_tf1.encoding import FeatureEncoder
    from afm_tf1.estimators import AFMClassifier, AFMRegressor, load
    from afm_tf1.model import AFM
    from afm_tf1.recommender import AFMRecommender

__all__ = ["AFM", "AFMClassifier", "AFMRecommender", "AFMRegressor", "EarlyStopping", "FeatureEncoder", "load"]
_HOMES = {
    "AFM": "model",
    "AFMRecommender": "recommender",
    "EarlyStopping": "early_stopping",
    "FeatureEncoder": "encoding",
}


def __getattr__(name: str) -> Any:
    """Names load on first use, so that `afm --help` need not wait for TensorFlow."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'estimators')}"), name)


def __dir__() -> list[str]:
    return __all__
