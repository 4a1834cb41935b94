"""A SavedModel for TensorFlow Serving: the encoder and the network in a graph of their own."""

import keyword
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from afm_tf1.backend import build_in_graph, create_graph, create_session_config, tf
from afm_tf1.encoding.limits import MAX_FIELDS
from afm_tf1.extensions import ExtendedAFM
from afm_tf1.graph import Weights
from afm_tf1.persistence.atomic_write import StrPath, check_directory_writable
from afm_tf1.serving.feature_graph import build_prediction
from afm_tf1.serving.text_graph import RawInputs, assert_condition, build_raw_inputs
from afm_tf1.tuning.fitted_model import FittedModel


def export_saved_model(fitted: FittedModel, path: StrPath) -> dict[str, tf.TensorSpec]:
    """Write the SavedModel to the directory `path`. Return the inputs of `serving_default`, by column name."""
    arrays = fitted.model.get_weights()
    with (
        _write_directory_atomically(Path(path)) as staging_path,
        build_in_graph(create_graph()),
        tf.Session(config=create_session_config()) as sess,
    ):
        weights = fitted.model.engine.builder.create_network()._initWeights()
        # The weights are fed: a constant would store each table twice, and a GraphDef is limited to 2 GB.
        for name, weight in weights.items():
            sess.run(weight.initializer, {weight.initial_value: arrays[name]})
        inputs = build_raw_inputs(fitted.encoder)
        names, outputs = (
            _assign_input_names(inputs.typed),
            {"prediction": _build_tensor_info(_build_prediction(fitted, weights, inputs))},
        )
        signatures = {
            signature: tf.saved_model.build_signature_def(
                {names[column]: _build_tensor_info(tensor) for column, tensor in columns.items()},
                outputs,
                tf.saved_model.PREDICT_METHOD_NAME,
            )
            for signature, columns in (("serving_default", inputs.typed), ("text", inputs.text))
            if columns
        }
        try:
            builder = tf.saved_model.Builder(str(staging_path))
            # The default, sharded Saver starts the host's eager runtime, which a forked child cannot shut down.
            saver = tf.train.Saver()
            builder.add_meta_graph_and_variables(
                sess, [tf.saved_model.SERVING], signatures, main_op=tf.tables_initializer(), saver=saver
            )
            builder.save()
        except tf.errors.OpError as error:  # such as a full disk
            raise OSError(f"cannot write {path}: {error.message.splitlines()[0]}") from error
    return {column: tf.TensorSpec(tensor.shape, tensor.dtype, names[column]) for column, tensor in inputs.typed.items()}


def _assign_input_names(columns: Iterable[str]) -> dict[str, str]:
    """Name each input after its column. `tf.saved_model.load` requires a unique Python identifier for each."""

    def to_identifier(name: str) -> str:
        return ("" if name[:1].isalpha() else "arg_") + re.sub(r"\W", "_", name)

    names, reserved = {}, {"self", *keyword.kwlist}
    for column in sorted(columns, key=lambda column: to_identifier(column) != column or column in reserved):
        name = "".join(c if to_identifier(c).isidentifier() else "_" for c in column) or "_"
        while to_identifier(name) in reserved:
            name += "_"
        names[column] = name
        reserved.add(to_identifier(name))
    return names


@contextmanager
def _write_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a staging directory, whose contents move to `path` when the block succeeds."""
    _check_path_unused(path)
    check_directory_writable(path)
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    directory = target if target.exists() else target.parent
    with tempfile.TemporaryDirectory(prefix=".export-", dir=directory) as temporary_directory:
        yield (staging_path := Path(temporary_directory, "model"))
        if directory != target:
            staging_path.rename(target)  # fails if another process has written to `target`
        else:  # an empty directory is not replaced: it may be a mount point, and Windows cannot replace one
            for part in sorted(
                staging_path.iterdir(), key=Path.is_file
            ):  # servers look for saved_model.pb, so it goes last
                part.rename(target / part.name)


def _check_path_unused(path: Path) -> None:
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    directory = path.parent if path.name.isdecimal() or not path.is_dir() else path
    if (directory / "saved_model.pb").exists():
        raise ValueError(f"{path} already holds a model: export to a new directory")
    version = 1 + max((int(other.name) for other in directory.iterdir() if other.name.isdecimal()), default=0)
    raise ValueError(f"{path} already exists: export to a new directory, such as {directory / str(version)}")


def _build_prediction(fitted: FittedModel, weights: Weights, inputs: RawInputs) -> tf.Tensor:
    spec = fitted.model.engine.get_spec(fitted.model.use_attention)
    *_, index, value, field = inputs
    field_size = fitted.encoder.field_size
    if fitted.encoder.is_sparse and (spec.builds_pairs or isinstance(fitted.model, ExtendedAFM)):
        # These graphs have a fixed field_size. The pair loop costs its square per row, so the margin is small.
        field_size = min(MAX_FIELDS, field_size + max(4, field_size // 4))
        padding = field_size - tf.shape(index)[1]
        padding = assert_condition(
            padding, padding >= 0, f"a row has more than {field_size} features, the limit of this export"
        )
        index, value = (tf.ensure_shape(tf.pad(x, [[0, 0], [0, padding]]), [None, field_size]) for x in (index, value))
    return build_prediction(fitted, weights, (index, value, field), field_size)


def _build_tensor_info(tensor: tf.Tensor) -> tf.TensorInfo:
    """`tf.saved_model.build_tensor_info` would print a deprecation warning."""
    return tf.TensorInfo(name=tensor.name, dtype=tensor.dtype.as_datatype_enum, tensor_shape=tensor.shape.as_proto())
