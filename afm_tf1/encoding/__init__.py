"""Raw tables and sparse matrices in, encoded rows out."""

from afm_tf1.encoding.encoder import FeatureEncoder

__all__ = ["FeatureEncoder"]
