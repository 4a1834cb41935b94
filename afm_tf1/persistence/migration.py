"""Converts files of earlier format versions as they are read, so that no other module depends on those versions."""

from typing import Any

import numpy as np

from afm_tf1.encoding.migration import migrate_encoder_state

ENCODER_PREFIX = "encoder/"


def migrate_archive(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Convert `header` and `arrays` in place from format version 1 or 2. `header["version"]` keeps its value."""
    if "encoder" in header:
        names = [name for name in arrays if name.startswith(ENCODER_PREFIX)]
        encoder_arrays = {name.removeprefix(ENCODER_PREFIX): arrays.pop(name) for name in names}
        header["encoder"], encoder_arrays = migrate_encoder_state(header["version"], header["encoder"], encoder_arrays)
        arrays |= {ENCODER_PREFIX + name: array for name, array in encoder_arrays.items()}
    for name in list(arrays):
        prefix, _, key = name.partition("/")
        if prefix in ("state", "best", "validated") and key in (
            "feature_count",
            "row_count",
            "fit_count",
            "step_count",
        ):
            arrays[f"{prefix}/counters/{key}"] = arrays.pop(name)
    if header["kind"] == "model":
        _migrate_model(header, arrays)
    elif header["kind"] == "checkpoint":
        _migrate_checkpoint(header)


def _migrate_model(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    header["fitted"] = {name.removesuffix("_"): value for name, value in header["fitted"].items()}
    for name in [name for name in arrays if name.startswith("typical/")]:
        arrays[name.replace("typical/", "background/")] = arrays.pop(name)
    if header.get("class") == {"module": "afm_tf1.tuning.extended", "name": "ExtendedAFM"}:
        del header["class"]
        extensions = {name: header["graph"].pop(name) for name in ("row_attention", "use_frequency", "members")}
        header["extensions"] = extensions | {"field_count": header["graph"].pop("first_fields")}


def _migrate_checkpoint(header: dict[str, Any]) -> None:
    header["hyperparameters"] = header.pop("chosen")
    keys = {"number": "index", "epochs": "max_epochs", "stopper": "early_stopping"}
    keys |= {"train_result": "train_curve", "valid_result": "valid_curve"}
    header["stages"] = [{keys[name]: value for name, value in stage.items()} for stage in header["stages"]]
    for early_stopping in filter(None, (stage["early_stopping"] for stage in header["stages"])):
        early_stopping["epochs_without_gain"] = early_stopping.pop("idle_epochs")
