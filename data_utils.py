"""The tutorial's door to the demo data, the file readers and the encoder that makes `Xi` and `Xv`."""

from afm_tf1.demo import PLANTED_PAIRS, demo_clicks, demo_plays
from afm_tf1.encoding import FeatureEncoder
from afm_tf1.readers import read_sparse, read_table

__all__ = ["PLANTED_PAIRS", "FeatureEncoder", "demo_clicks", "demo_plays", "read_sparse", "read_table"]
