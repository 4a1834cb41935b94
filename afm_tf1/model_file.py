"""A fitted model as the header and the arrays of an archive. docs/model-file.md describes the keys."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from afm_tf1.encoding import FeatureEncoder
from afm_tf1.encoding.rows import Rows
from afm_tf1.extensions import ExtendedAFM, get_extensions
from afm_tf1.model import AFM
from afm_tf1.parameters import NO_OUTPUT, serialize_parameters
from afm_tf1.persistence import archive
from afm_tf1.tuning.background import BackgroundSample
from afm_tf1.tuning.fitted_model import FittedModel
from afm_tf1.tuning.targets import MAX_CLASSES, Target

REFERENCE_ROWS = 32
SCORE_TOLERANCE = 1e-4  # relative; processors round differently


def pack(fitted: FittedModel) -> tuple[archive.Header, archive.Arrays]:
    (encoder_header, encoder_arrays), model, target = fitted.encoder.get_state(), fitted.model, fitted.target
    header = {
        "encoder": encoder_header,
        "target": {"classes": target.classes, "scale": target.scale, "offset": target.offset, "limits": target.limits},
        "graph": serialize_parameters(model),
        "results": model.get_results(),
    }
    if target.negative_labels:
        header["target"]["negative_labels"] = list(target.negative_labels)
    if isinstance(model, ExtendedAFM):
        del header["graph"]["output_size"], header["graph"]["selects_class"]  # the classes determine them
        extensions = {name: header["graph"].pop(name) for name in get_extensions(None)}
        header["extensions"] = extensions | {"field_count": header["graph"].pop("weight_field_count")}
    elif type(model) is not AFM:
        header["class"] = {"module": type(model).__module__, "name": type(model).__name__}
    arrays = archive.add_prefix("encoder", encoder_arrays) | archive.add_prefix("state", model.engine.get_state())
    arrays |= archive.add_prefix("reference", _simulate_reference_rows(fitted))
    return header, arrays | archive.add_prefix("background", fitted.background.pack() if fitted.background else {})


def unpack(header: archive.Header, arrays: archive.Arrays) -> FittedModel:
    encoder = FeatureEncoder.from_state(header["encoder"], archive.select_prefix("encoder", arrays))
    parameters, state = header["graph"] | NO_OUTPUT, archive.select_prefix("state", arrays)
    # These sizes are checked against the stored arrays before any Variable is allocated.
    K, A = parameters["embedding_size"], parameters["attention_size"]
    shapes = {"feature_embedding": (parameters["feature_size"], K), "attention_w": (K, A)}
    if any(state[name].shape != shape for name, shape in shapes.items() if name in state):
        raise ValueError("its parameters do not match its weights")
    has_same_fields = encoder.is_sparse or encoder.field_size == parameters["field_size"]
    if encoder.feature_size != parameters["feature_size"] or not has_same_fields:
        raise ValueError("its vocabulary does not match its weights")
    target = _unpack_target(**header["target"])
    model_class = _find_subclass(**header["class"]) if "class" in header else AFM
    if extensions := header.get("extensions"):
        model_class = ExtendedAFM
        parameters |= {name: extensions.get(name, default) for name, default in get_extensions(None).items()}
        parameters |= {"weight_field_count": extensions["field_count"], "output_size": target.output_size}
    elif target.output_size > 1:
        raise ValueError("its classes do not match its weights")
    if not all(np.isfinite(array).all() for array in state.values()):
        raise ValueError("some weights are not finite")
    model = model_class(**parameters)
    _restore_state(model, state, archive.select_prefix("reference", arrays))
    model.set_results(header["results"])
    cells = archive.select_prefix("background", arrays)
    sizes = encoder.feature_size, encoder.field_size, model.score_shape
    return FittedModel(encoder, target, model, BackgroundSample.unpack(cells, *sizes) if cells else None)


def _simulate_reference_rows(fitted: FittedModel) -> archive.Arrays:
    """Rows of random features, with their raw scores. They depend on no training row."""
    encoder, rng, shape = fitted.encoder, np.random.default_rng(0), (REFERENCE_ROWS, fitted.model.field_size)
    if encoder.is_sparse:
        index = rng.integers(encoder.feature_size, size=shape)
    else:
        index = np.column_stack([rng.choice(features, REFERENCE_ROWS) for features in encoder.features_])
    value = np.ones(shape) if encoder.is_single and not encoder.is_sparse else rng.uniform(0.5, 1, shape)
    reference: archive.Arrays = {"index": index.astype(np.int32), "value": value.astype(np.float32)}
    # The rows have the form of the model's usual input, so that scoring them builds no further network.
    reference |= {} if encoder.is_single else {"field": np.arange(shape[1])}
    return reference | {"score": _score_reference_rows(fitted.model, reference)}


def _score_reference_rows(model: AFM, reference: archive.Arrays) -> np.ndarray:
    return model.raw_scores(Rows.from_padded(reference["index"], reference["value"], reference.get("field")))


def _restore_state(model: AFM, state: archive.Arrays, reference: archive.Arrays) -> None:
    """Refuse a file whose weights or scores are not those of today's class. Versions 1 and 2 have no scores."""
    class_name = "AFM" if isinstance(model, ExtendedAFM) else type(model).__name__
    problem = f"was trained with another version of the class {class_name} or of graph.py"
    stored_shapes, shapes = {name: array.shape for name, array in state.items()}, model.engine.variables.shapes
    if different := sorted(stored_shapes.items() ^ shapes.items()):
        name = different[0][0]
        raise archive.UnreadableFileError(
            f"{problem}: the weight {name!r} has the shape {stored_shapes.get(name, 'absent')} in the file, and "
            f"{shapes.get(name, 'absent')} in this code. Restore the earlier code, or train again"
        )
    model.engine.set_state(state)
    if reference:
        error = np.abs(_score_reference_rows(model, reference) - reference["score"]).max()
        if not error <= SCORE_TOLERANCE * (1 + np.abs(reference["score"]).max()):
            raise archive.UnreadableFileError(
                f"{problem}: its scores differ by up to {error:.2g}. Restore the earlier code, or train again"
            )


def _find_subclass(module: str, name: str) -> type[AFM]:
    """The most recently defined class of that name, preferably from `module`. A file never causes an import."""
    classes = [AFM]
    for each in classes:
        classes += each.__subclasses__()
    if not (matches := [each for each in classes[::-1] if each.__name__ == name]):
        raise archive.UnreadableFileError(
            f"holds a model of the class {name}: define or import that class in Python first"
        )
    return max(matches, key=lambda each: each.__module__ == module)


def _unpack_target(
    classes: list[Any] | None,
    scale: float,
    offset: float,
    limits: list[float] | None,
    negative_labels: Sequence[str] = (),
) -> Target:
    if classes is not None and not 2 <= len(classes) <= MAX_CLASSES:
        raise ValueError(f"it does not have from 2 to {MAX_CLASSES} classes")
    if not (scale > 0 and np.isfinite([scale, offset, *(limits or ())]).all()):
        raise ValueError("its label scale is not valid")
    bounds = None if limits is None else (float(limits[0]), float(limits[1]))
    return Target(
        None if classes is None else np.array(classes),
        float(scale),
        float(offset),
        bounds,
        list(map(str, negative_labels)),
    )
