"""Parses text as a category key, a list or a number. The patterns use RE2 syntax, so exported graphs share them."""

import unicodedata
from decimal import Decimal
from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

type Rewrites = list[tuple[str, str]]
type Rules = list[tuple[str, Rewrites]]  # a pattern, and the rewrites for the cells that match it

SPACES = " \t\n\r\u00a0\u3000"
LIST_SEPARATOR = "|"
KEY_REWRITES = [(r"^(-?\d+)\.0+$", r"\1"), (r"^(?i:true)$", "true"), (r"^(?i:false)$", "false")]
MAX_EXACT_INTEGER = 2**53  # float64 represents every integer below this
BOOLEANS = {"true": "1", "false": "0"}
BOOLEAN_REWRITES = [(f"^{word}$", number) for word, number in BOOLEANS.items()]
NORMALIZING_REWRITES = [
    (r"^0*(\d+)(?:(\.\d*[1-9])0*)?$", r"\1\2"),
    *BOOLEAN_REWRITES,
]  # strips leading and trailing zeros

# Unicode spaces become ASCII spaces, and zero-width characters are removed.
SPACE_RULES: Rules = [
    (
        r"[^\P{Zs} ]|[\x{200b}\x{2060}\x{feff}]",
        [(r"\p{Zs}", " "), (r"[\x{200b}\x{2060}\x{feff}]", ""), ("^ +| +$", "")],
    )
]

# The words that `pandas.read_csv` converts to NaN.
PANDAS_NA_WORDS = frozenset(["NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "None", "NULL", "null"])
MISSING = r"^(?i:|na|n/a|#n/a|<na>|nan|nat|null|none|\\n|\?|--?)$"
BLANK_VECTOR = MISSING + r"|^\[\]$"
NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|(?i:inf|infinity))$"
DECORATED = r"^\D{0,5}\d[\d.,'’ \x{a0}\x{2009}\x{202f}]*\D{0,4}$"
CURRENCY = r"(US|R)?\p{Sc}|元|USD|EUR|GBP|CNY|RMB|JPY|CHF"
DECORATIONS = [
    (r"[\x{a0}\x{2009}\x{202f}'’]", " "),
    ("−", "-"),
    (rf" ?({CURRENCY}) ?", ""),
    (r"^\((.*)\)$", r"-\1"),
    (r" ?%$", "e-2"),
]
GROUPED = r"^[+-]?[1-9]\d{0,2}(,\d\d)*([, ]\d{3})+(\.\d+)?(e-2)?$"
ONE_COMMA = r"^[+-]?[1-9]\d{0,2},\d{3}(e-2)?$"
DECIMAL_COMMA = r"^[+-]?((\d+|\d{1,3}([. ]\d{3})+),\d+|\d{1,3}\.\d{3}\.\d{3})(e-2)?$"

# Text that looks like an amount, a duration or a time. A letter before the digits (u123, E11.9) or an arbitrary capital
# after them (12A, 1234 AB) marks an identifier instead.
AMOUNT = r"([-+−]\p{Zs}?)?\d([\d.,'’\p{Zs}]*\d)?\p{Zs}?"
CURRENCY_CODES = "USD|EUR|GBP|CNY|JPY|CHF|CAD|AUD|NZD|INR|BRL|MXN|KRW|RUB|PLN|SEK|NOK|DKK|CZK|HKD|SGD|TRY|ZAR|AED|IDR"
PREFIX = rf"[~≈<>≤≥–]=?|[-(]?(\pL{{0,3}}\p{{Sc}}|{CURRENCY_CODES}|(Rs|Rp|RM|kr|Fr)\.?)"
UNIT = rf"[KMB]|[KMGT]B|[CD]R|{CURRENCY_CODES}|\p{{Lu}}?[\p{{Ll}}\p{{Lo}}\p{{Sc}}°%‰\"″][\pL\p{{Sc}}/²³.]{{0,9}}"
QUANTITY_LIKE = "|".join(
    [
        rf"^({PREFIX})\p{{Zs}}?{AMOUNT}({UNIT})?([.,]?[-+–]|\))?$",  # CA$1,200.50
        rf"^({AMOUNT}({UNIT})[, ]*)+$|^{AMOUNT}[.,]?[-+–]$",  # 1.2K, 1h 30m, 50.00-
        # A fraction with a short prefix or suffix: 40.7° N, R 12.50, '12.5, ="12.5", Decimal('12.5'), 1.5D+03
        r"^([^\pL\d#§]{0,3}|[RS][ /]{1,2}|[\w.]+\(.?)-?\d[\d,]*\.\d+([^\d.-]\D{0,9}|D[-+]\d+)?$",
        r"^-?PT?(\d[\d.]*[YMWDHS]T?)+$|^[A-Z]{3} -?\d[\d,]*\.\d\d$",  # PT1H30M, THB 12.50
        r"^(.{0,28}[ T]|\d+\.)?[-+]?\d{1,4}:[0-5]\d(:[0-5]\d)?([.,]\d+)?([ Z+-].{0,24})?$",  # 125:30:10, 3 days 04:05
        r"^[^\P{Nd}0-9][\p{Nd}\pP]*$",  # digits of other scripts
    ]
)
# 846 sq ft, $846 / month, 846 THB. An address has this form too, so many cells must have the same unit.
NUMBER_WITH_UNIT = rf"^({PREFIX})?{AMOUNT}[ /] ?(\p{{Ll}}[\p{{Ll}}\d\pP ]{{1,20}}|[A-Z]{{3}}|[KMG]?W|V|KG|KM|TL)$"
ALPHANUMERIC_CODE = r"^([A-Za-z]+-?\d|\d+[A-Za-z])[\w.-]*$"  # V57, 85123A
DOTTED_ID = r"^\d{6,}\.\d{9,}$"  # 1234567890.1612345678

BRACKETED = r"""^(\[\s*['"].*\]|\[[^\[\]|]*\]|\{[^{}|]*\}|\(['"\d][^()|]*,[^()|]*\))$"""
BRACKETS: Rules = [
    (r"^\[[-+.\de\s]*\]$", [(r"\s+", ",")]),  # as NumPy prints
    (BRACKETED, [(r"^.|.$", ""), (r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]+))\s*,?|,""", r"\1\2\3|"), (r"^\|+|\|+$", "")]),
]


class NumberFormat(IntEnum):
    MISSING = 0
    NUMBER = 1
    PADDED = 2  # 007
    THOUSANDS = 3  # 1,234.5 or 1,234,567
    ONE_COMMA = 4  # 1,234, which is ambiguous between THOUSANDS and DECIMAL_COMMA
    DECIMAL_COMMA = 5  # 1,5 or 1.234,5
    WORD = 6
    LONG = 7  # more digits than a float holds


def match_pattern(text: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).to_numpy(zero_copy_only=False) if len(text) else np.zeros(0, bool)


def match_where(text: pa.Array, mask: np.ndarray, pattern: str) -> np.ndarray:
    """`mask`, restricted to the cells that match `pattern`. The other cells are not scanned."""
    matches = mask.copy()
    matches[mask] = match_pattern(text.filter(mask), pattern)
    return matches


def apply_rewrites(text: pa.Array, rewrites: Rewrites) -> pa.Array:
    for pattern, replacement in rewrites:
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def apply_rules(text: pa.Array, rules: Rules) -> pa.Array:
    for pattern, rewrites in rules:
        if (matches := match_pattern(text, pattern)).any():
            text = pc.replace_with_mask(text, matches, apply_rewrites(text.filter(matches), rewrites))
    return text


def to_keys(text: pa.Array) -> pa.Array:
    """The canonical key of each category, and "" for a missing value."""
    text = pc.utf8_trim(text.fill_null("") if text.null_count else text, SPACES)
    return apply_rules(text, [("|".join(pattern for pattern, _ in KEY_REWRITES), KEY_REWRITES)])


def fold_text(text: str) -> str:
    """Normalize letter case, Unicode form and character width."""
    return unicodedata.normalize("NFKD", text).casefold()


def normalize_keys(keys: pa.Array) -> pa.Array:
    """Remove the differences that other tools introduce: case, Unicode form, zero padding, exponents, booleans."""
    keys, is_unicode = pc.ascii_lower(keys), pc.invert(pc.string_is_ascii(keys))
    if is_unicode.true_count:  # Arrow has no Unicode case folding
        folded = pa.array(map(fold_text, keys.filter(is_unicode).to_pylist()), keys.type)
        keys = pc.replace_with_mask(keys, is_unicode, folded)
    if (has_exponent := match_pattern(keys, r"^-?\d(\.\d+)?e[-+]\d\d?$")).any():  # Python's 1e-05 is Arrow's 0.00001
        positional = [f"{Decimal(key):f}" for key in keys.filter(has_exponent).to_pylist()]
        keys = pc.replace_with_mask(keys, has_exponent, pa.array(positional, keys.type))
    return apply_rules(keys, [(r"^(0[\d.]+|\d+\.\d+0|true|false)$", NORMALIZING_REWRITES)])


def build_list_rules(list_syntax: str) -> Rules:
    """Rules that rewrite a list as a|b|c. `list_syntax` holds the separator, and "[" if brackets are allowed."""
    separators = [rf"\x{ord(separator):02x}" for separator in list_syntax.strip("[|")]
    return BRACKETS * ("[" in list_syntax) + [(separator, [(separator, LIST_SEPARATOR)]) for separator in separators]


def is_integer_valued(numbers: np.ndarray) -> np.ndarray:
    return (numbers == np.floor(numbers)) & (np.abs(numbers) < MAX_EXACT_INTEGER)


def format_number(number: float) -> str:
    return str(int(number)) if number.is_integer() and abs(number) < MAX_EXACT_INTEGER else repr(number)


def parse_numbers(keys: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Each key's number (NaN if it has none; commas count as thousands separators) and its NumberFormat."""
    numbers, formats = np.full(len(keys), np.nan), np.full(len(keys), NumberFormat.WORD, np.int8)
    is_plain = match_pattern(keys, NUMBER)
    text = keys.filter(is_plain)
    numbers[is_plain] = text.cast(pa.float64())
    formats[is_plain] = np.where(match_pattern(text, r"^0\d+$"), NumberFormat.PADDED, NumberFormat.NUMBER)
    formats[match_where(keys, np.abs(numbers) >= MAX_EXACT_INTEGER, r"^[+-]?\d+$")] = NumberFormat.LONG
    formats[match_where(keys, ~is_plain, MISSING)] = NumberFormat.MISSING

    if len(remaining := np.flatnonzero(match_where(keys, formats == NumberFormat.WORD, DECORATED))):
        text = apply_rewrites(keys.take(remaining), DECORATIONS)
        readable = match_pattern(text, f"{NUMBER}|{GROUPED}")
        numbers[remaining[readable]] = apply_rewrites(text.filter(readable), [("[, ]", "")]).cast(pa.float64())
        formats[remaining] = np.select(
            [
                match_pattern(text, ONE_COMMA),
                readable & match_pattern(text, ","),
                readable,
                match_pattern(text, DECIMAL_COMMA),
            ],
            [NumberFormat.ONE_COMMA, NumberFormat.THOUSANDS, NumberFormat.NUMBER, NumberFormat.DECIMAL_COMMA],
            NumberFormat.WORD,
        )
    return numbers, formats
