"""Columns of categories, and of lists of them."""

import re
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from itertools import repeat
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from afm_tf1.encoding.cells import TEXT, Cells
from afm_tf1.encoding.entries import (
    MISSING_FEATURE,
    Entries,
    create_array_field,
    format_bucket_labels,
    hash_keys,
    select_frequent_values,
)
from afm_tf1.encoding.parsing import PANDAS_NA_WORDS, SPACE_RULES, Rules, apply_rules, normalize_keys, to_keys
from afm_tf1.encoding.statistics import MAX_SPELLINGS, ValueCounter

RARE_FEATURE, FIRST_KEY = 1, 2
SMALL_FLOAT = re.compile(r"-?(0\.0000\d+|\d(\.\d+)?e-\d\d?)")


def _lookup_exact(keys: pa.Array, features: dict[str, int]) -> np.ndarray:
    text = keys.to_numpy(zero_copy_only=False)
    return np.fromiter(map(features.get, text, repeat(RARE_FEATURE)), np.int64, len(text))


@dataclass
class CategoryEncoder:
    """Features: missing, rare, then the keys or the hash buckets."""

    name: str
    keys: list[str] = field(default_factory=list)
    buckets: int = 0
    rare_value_hashes: np.ndarray = create_array_field(np.uint32)  # see `select_frequent_values`
    has_missing: bool = False  # whether the training data had a missing cell
    spellings: list[str] = field(default_factory=list)  # other than its key, in which training saw a known value
    normalizes_spaces: bool = True  # False in models of format versions 1 and 2

    is_single: ClassVar[bool] = True
    type_name: ClassVar[str] = "category"

    @property
    def size(self) -> int:
        return FIRST_KEY + len(self.keys) + self.buckets

    @property
    def feature_ids(self) -> list[np.ndarray]:
        return [np.arange(self.size)]

    @cached_property
    def features(self) -> dict[str, int]:
        """Features by key. If training had no blank, a blank is the one key that pandas would read as NaN, if any."""
        features = {key: feature for feature, key in enumerate(self.keys, FIRST_KEY)}
        aliases = [features[word] for word in PANDAS_NA_WORDS if word in features and not self.has_missing]
        return features | {"": aliases[0] if len(aliases) == 1 else MISSING_FEATURE}

    @property
    def key_rules(self) -> Rules:
        return SPACE_RULES if self.normalizes_spaces else []

    @cached_property
    def normalized_features(self) -> dict[str, int]:
        """Features by normalized key. A normalized key that several keys share maps to the rare feature."""
        features: dict[str, int] = {}
        for feature, key in enumerate(normalize_keys(pa.array(self.keys, TEXT)).to_pylist(), FIRST_KEY):
            features[key] = RARE_FEATURE if key in features else feature
        return features

    def lookup(self, keys: pa.Array) -> np.ndarray:
        keys = apply_rules(keys, self.key_rules)
        if self.buckets:
            return np.where(pc.equal(keys, ""), MISSING_FEATURE, FIRST_KEY + hash_keys(keys, self.buckets))
        index = _lookup_exact(keys, self.features)
        if len(unseen := np.flatnonzero(index == RARE_FEATURE)):
            index[unseen] = _lookup_exact(normalize_keys(keys.take(unseen)), self.normalized_features)
        return index

    def encode(self, cells: Cells) -> Entries:
        # Fast path for small requests: text that equals a known key needs no regular expression.
        is_few = len(cells.values) <= 64 and cells.values.type == TEXT
        known = [self.features.get(text or "") for text in cells.values.to_pylist()] if is_few else [None]
        index = self.lookup(cells.keys) if None in known else np.array(known, np.int64)
        return Entries.single(index, index == RARE_FEATURE)

    def update_vocabulary(self, counter: ValueCounter) -> Self:
        if self.buckets:
            return self
        encoded = apply_rules(counter.keys, self.key_rules).dictionary_encode()
        keys, counts = encoded.dictionary, np.bincount(encoded.indices, counter.counts).astype(np.int64)
        text, is_new = keys.to_numpy(zero_copy_only=False), _lookup_exact(keys, self.features) == RARE_FEATURE
        capacity = counter.get_capacity(len(self.keys))
        added, rare_value_hashes = select_frequent_values(
            text[is_new], counts[is_new], self.rare_value_hashes, counter.min_count, capacity
        )
        column = replace(self, keys=self.keys + added.tolist(), rare_value_hashes=rare_value_hashes)
        # A rare key that normalizes to a frequent key of the same data is a distinct value, so it needs a feature.
        exact, index = _lookup_exact(keys, column.features), column.lookup(keys)
        variants = text[(exact != index) & np.isin(index, exact)][: counter.get_capacity(len(column.keys))]
        column = replace(self, keys=column.keys + variants.tolist(), rare_value_hashes=rare_value_hashes)
        inexact = counter.keys.filter(_lookup_exact(counter.keys, column.features) == RARE_FEATURE)
        seen = [*self.spellings, *counter.spellings, *inexact[:MAX_SPELLINGS].to_pylist()]
        return replace(column, spellings=list(column._lookup_spellings(seen))[:MAX_SPELLINGS])

    def _lookup_spellings(self, spellings: list[str]) -> dict[str, int]:
        """The feature of each of `spellings` that has a known value."""
        features = self.lookup(to_keys(pa.array(spellings, TEXT))).tolist() if spellings else []
        return {text: feature for text, feature in zip(spellings, features, strict=True) if feature != RARE_FEATURE}

    def map_notations(self) -> dict[str, int]:
        """Features by key, and by the other notations of keys that are small floats: 1e-05 and 0.00001."""
        floats = [key for key in self.keys if SMALL_FLOAT.fullmatch(key)]
        notations = [text for key in floats for text in (repr(float(key)), f"{Decimal(key):f}")]
        return self.features | self._lookup_spellings(notations)

    def map_spellings(self) -> dict[str, int]:
        """Features by exact text: the keys, their spellings in training, and in other letter case or as floats."""
        variants = (
            text for key in self.keys[:MAX_SPELLINGS] for text in (key.lower(), key.upper(), key.title(), f"{key}.0")
        )
        return self.map_notations() | self._lookup_spellings(
            [*self.spellings, *variants, " ", "True", "False", "true", "false"]
        )

    def feature_names(self) -> list[str]:
        labels = "(missing)", "(rare)", *self.keys, *format_bucket_labels(self.buckets)
        return [f"{self.name}={label}" for label in labels]

    def describe(self) -> str:
        summary = f"hashed into {self.buckets:,} buckets" if self.buckets else f"{len(self.keys):,} values"
        return f"{self.type_name}, {summary}"


@dataclass
class ListEncoder(CategoryEncoder):
    list_syntax: str = "["  # see `build_list_rules`

    is_single = False
    type_name = "list"

    def encode(self, cells: Cells) -> Entries:
        parents, codes, keys = cells.factorize_items(self.list_syntax)
        empty = np.flatnonzero(np.bincount(parents, minlength=len(cells.values)) == 0)
        index = np.concatenate([self.lookup(keys)[codes], np.full(len(empty), self.features[""])])
        parents, index = np.divmod(np.sort(np.concatenate([parents, empty]) * self.size + index), self.size)
        lengths = np.bincount(parents)
        unseen = np.bincount(parents, index == RARE_FEATURE) > 0
        return Entries(lengths, index, (1 / lengths[parents]).astype(np.float32), unseen)

    def update_vocabulary(self, counter: ValueCounter) -> Self:
        return replace(super().update_vocabulary(counter), list_syntax=counter.list_syntax)

    def describe(self) -> str:
        separator = self.list_syntax.strip("[|")
        return super().describe() + f", split at {separator!r}" * bool(separator)
