"""Converts encoder states of earlier format versions, so that no other module of the encoder depends on them."""

import copy
from typing import Any

import numpy as np

from afm_tf1.encoding.entries import truncate_hashes

type State = tuple[dict[str, Any], dict[str, np.ndarray]]

# From version 2 to version 3. Other keys are unchanged.
RENAMED_KEYS = {
    "kind": "type",
    "text": "vocabulary",
    "offsets": "vocabulary_offsets",
    "buckets": "bucket_count",
    "waiting": "rare_value_hashes",
    "marks": "list_syntax",
    "own": "exact_values",
    "knots_are_values": "is_discrete",
    "thousands": "has_thousands_separator",
    "clock": "time_format",
    "cells": "cell_count",
    "recurring": "recurring_count",
    "order": "date_order",
    "centres": "centers",
    "longest_row": "max_row_length",
    "reach": "log_threshold",
}
# With the values that preserve the predictions. A column ignores the keys of other types.
ADDED_KEYS = {"utc_offset": None, "has_missing": True, "has_trend": False, "normalizes_spaces": False}


def migrate_encoder_state(version: int, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> State:
    """Return the state in the current format. `arrays` has no "encoder/" prefix. The arguments are not modified."""
    meta, arrays = copy.deepcopy(meta), dict(arrays)
    if version == 1:
        _upgrade_version_1(meta, arrays)
    if version <= 2:
        _upgrade_version_2(meta, arrays)
    return meta, arrays


def _upgrade_version_2(meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    arrays["feature_indices"], meta["columns"] = arrays.pop("features"), []
    for index, column in enumerate(meta.pop("parts")):
        names = [name for name in arrays if name.startswith(f"field{index}_")]
        column_arrays = _rename_keys({name.partition("_")[2]: arrays.pop(name) for name in names})
        if column.get("name") in meta["dropped"]:  # version 2 stored the hashes of a left-out column, after the others
            continue
        if (hashes := column_arrays.get("rare_value_hashes")) is not None:
            column_arrays["rare_value_hashes"] = truncate_hashes(hashes, len(hashes))
        if "vocabulary" in column_arrays:
            column_arrays |= {"spellings": np.empty(0, np.uint8), "spellings_offsets": np.zeros(1, np.int64)}
        meta["columns"].append(_rename_keys(column) | ADDED_KEYS)
        arrays |= {f"columns/{index}/{key}": array for key, array in column_arrays.items()}


def _rename_keys(mapping: dict[str, Any]) -> dict[str, Any]:
    return {RENAMED_KEYS.get(key, key): value for key, value in mapping.items()}


def _upgrade_version_1(meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Every column of version 1 is one of version 2 without the newer features, so its encoding is unchanged."""
    arrays["features"] = np.argsort(arrays["owners"], kind="stable").astype(np.int32)
    for field, column in enumerate(meta["parts"]):
        prefix = f"field{field}"
        arrays |= {f"{prefix}_waiting": np.empty(0, np.uint32), f"{prefix}_line": np.empty(0)}
        if column["kind"] == "list":
            column["marks"] = "|"
        elif column["kind"] == "date":
            column["has_weekdays"] = True
        elif column["kind"] == "number":
            column |= {"has_weekdays": False, "has_hours": False, "clock": "", "cells": 1}
            column["recurring"] = int(column.pop("like_ids"))
        elif column["kind"] == "sparse":
            column["has_fields"] = False
            column["reach"] = float(np.finfo(np.float64).max)
            arrays[f"{prefix}_centres"] = np.zeros_like(arrays[f"{prefix}_scales"])
