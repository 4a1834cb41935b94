"""What the encoder stores, under which keys, and what it must not store. All data is simulated."""

import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from test_encoder import encode_to_dicts, fit_encoder, make_column

from afm_tf1 import FeatureEncoder
from afm_tf1.encoding.migration import migrate_encoder_state

COMMON_KEYS = "type name has_missing"
CATEGORY_KEYS = f"""{COMMON_KEYS} vocabulary vocabulary_offsets spellings spellings_offsets bucket_count
    rare_value_hashes normalizes_spaces"""
QUANTITY_KEYS = f"{COMMON_KEYS} blend knots line has_weekdays has_hours has_trend"
NUMBER_KEYS = """exact_values bucket_count rare_value_hashes knots_only is_discrete has_thousands_separator time_format
    cell_count recurring_count"""
PHONES = [f"555-{number:07}" for number in np.random.default_rng(0).choice(300_000, 100, replace=False)]


@pytest.mark.parametrize(
    ("X", "expected"),
    [
        (make_column(["a"] * 2), CATEGORY_KEYS),
        (make_column([["a"]] * 2), f"{CATEGORY_KEYS} list_syntax"),
        (make_column([1, 2]), f"{QUANTITY_KEYS} {NUMBER_KEYS}"),
        (make_column(["2024-01-01"]), f"{QUANTITY_KEYS} date_order utc_offset"),
        (make_column([[0.5, 1.0]]), f"{COMMON_KEYS} list_syntax centers scales"),
        (sparse.eye_array(2), "type ids centers scales bucket_count max_row_length log_threshold has_fields"),
    ],
)
def test_the_keys_of_format_version_3(X, expected):
    meta, arrays = fit_encoder(X).get_state()
    assert meta.keys() == {"settings", "input_names", "dropped", "columns"}
    keys = {*meta["columns"][0], *(name.removeprefix("columns/0/") for name in arrays)}
    assert keys == {"owners", "trained", "feature_indices", *expected.split()}


@pytest.mark.filterwarnings("ignore:column 'phone' is left out")
def test_nothing_that_is_stored_depends_on_a_dropped_column():
    stored = []
    for phones in PHONES, [phone + "1" for phone in PHONES]:
        X = pd.DataFrame({"phone": phones, "shop": "p"})
        encoder = fit_encoder(X[:50]).extend([X[50:]])
        meta, arrays = encoder.get_state()
        stored.append((meta, {name: array.tobytes() for name, array in arrays.items()}, pickle.dumps(encoder)))
    assert stored[0] == stored[1]


def read_version_2_state():
    """The state of a released classifier, and the index of its first category."""
    with zipfile.ZipFile(Path(__file__).parent / "released/version_2/classifier.afm") as archive:
        meta = json.loads(archive.read("header.json"))["encoder"]
        names = [name for name in archive.namelist() if name.startswith("encoder/")]
        arrays = {Path(name).stem: np.lib.format.read_array(archive.open(name)) for name in names}
    return meta, arrays, next(index for index, part in enumerate(meta["parts"]) if part["kind"] == "category")


def test_migration_discards_a_dropped_column_and_truncates_hashes():
    meta, arrays, index = read_version_2_state()
    hashes = pd.util.hash_array(np.array(PHONES, object), categorize=False).astype(np.uint32)
    prefix = f"field{len(meta['parts'])}"
    meta["parts"].append({"kind": "category", "name": "phone", "buckets": 0})
    meta["input_names"].append("phone")
    meta["dropped"]["phone"] = "it is different in every row"
    arrays |= {f"{prefix}_text": np.empty(0, np.uint8), f"{prefix}_offsets": np.zeros(1, np.int64)}
    arrays |= {f"{prefix}_waiting": hashes[:50], f"field{index}_waiting": hashes[50:]}
    encoder = FeatureEncoder.from_state(*migrate_encoder_state(2, meta, arrays))
    stored = np.concatenate([array for array in encoder.get_state()[1].values() if array.dtype == np.uint32])
    assert not np.isin(hashes, stored).any()
    assert np.flatnonzero(np.isin(hashes % 2**20, stored % 2**20)).tolist() == list(range(50, 100))


def test_a_migrated_category_keeps_its_encoding_of_spaces_and_blanks():
    meta, arrays, index = read_version_2_state()
    size = len(arrays[f"field{index}_offsets"]) - 1
    keys = [key.encode() for key in ["None", "a b", "a\u00a0b", *map(str, range(size - 3))]]
    arrays[f"field{index}_text"] = np.frombuffer(b"".join(keys), np.uint8)
    arrays[f"field{index}_offsets"] = np.cumsum([0, *map(len, keys)])
    encoder, name = FeatureEncoder.from_state(*migrate_encoder_state(2, meta, arrays)), meta["parts"][index]["name"]
    rows = encoder.encode_columns(pd.DataFrame({name: [None, "a\u00a0b"]}), [name])
    assert [encoder.feature_names()[i] for i in rows.index] == [f"{name}=(missing)", f"{name}=a\u00a0b"]


def test_the_hashes_of_rare_values_match_many_other_values():
    encoder = FeatureEncoder.from_state(*fit_encoder(make_column(PHONES), categorical="x").get_state())
    encoder.extend([make_column([f"555-{number:07}" for number in range(300_000)])])
    matches = {name.removeprefix("x=") for name in encoder.feature_names()[2:]}
    assert matches > set(PHONES) and 15 < len(matches) - len(PHONES) < 50  # 300,000 x 100 / 2^20 is 29


@pytest.mark.filterwarnings("ignore:column 'id' is left out")
def test_hash_collisions_do_not_restore_a_column_of_row_ids():
    X = pd.DataFrame({"id": [f"r{number}" for number in range(40_000)], "shop": "p"})
    encoder = fit_encoder(X[:20_000]).extend([X[20_000:]])
    assert encode_to_dicts(encoder, X[:1]) == [{"shop=p": 1}]
