"""Where results go, and what is never replaced."""

import contextlib
import csv
import gc
import io
import os
import shutil
import signal
import sys
import tempfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from afm_tf1 import AFMClassifier, load
from afm_tf1.cli import arguments, main
from afm_tf1.cli.outputs import write_table
from afm_tf1.encoding import limits
from afm_tf1.persistence import archive
from afm_tf1.tuning.checkpoint import Checkpoint

LOG = pd.DataFrame({"city": ["Zürich", "Bern", "Genf"] * 4, "size": ["007", "b"] * 6, "y": [0, 1] * 6})
TRAIN = ("--train", "log.csv", "--label", "y", "--epoch", "2", "--validation_fraction", "0")
PREDICT = ("predict", "--model", "m.afm", "--data", "log.csv")


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "m.afm"
    AFMClassifier(epoch=1, validation_fraction=0).fit(LOG.drop(columns="y"), LOG["y"]).save(path)
    return path


@pytest.fixture(autouse=True)
def input_files(afm, model_file):
    LOG.to_csv("log.csv", index=False)
    shutil.copy(model_file, "m.afm")


def read_files():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@contextlib.contextmanager
def redirect_stdout_descriptor(path, mode):
    with Path(path).open(mode) as file:
        before = os.dup(1)
        os.dup2(file.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(before, 1)
            os.close(before)


@pytest.mark.parametrize(("name", "mode"), [("/dev/stdout", "a"), ("/dev/fd/1", "w"), ("link", "a")])
def test_a_redirected_output_is_appended_to(afm, name, mode):
    Path("link").symlink_to("/dev/stdout")
    with redirect_stdout_descriptor("all.csv", mode):
        os.write(1, b"before\n")
        afm(*PREDICT, "--output", name)
        os.write(1, b"after\n")
    assert Path("all.csv").read_text() == f"before\n{afm(*PREDICT)}after\n"


def test_standard_output_may_not_be_an_input(afm):
    with redirect_stdout_descriptor("log.csv", "a"):
        assert "one of the inputs" in afm.error(*PREDICT)


def test_a_notebooks_standard_output(afm):
    with contextlib.redirect_stdout(io.StringIO()) as notebook:
        assert main([*PREDICT, "--keep", "city"]) == 0
    assert notebook.getvalue() == afm(*PREDICT, "--keep", "city")


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ([*TRAIN, "--model", "notes.txt"], "not a model"),
        ([*TRAIN, "--model", "checkpoint.afm"], "not a model"),
        ([*TRAIN, "--model", "locked.afm"], "read-only"),
        ([*TRAIN, "--model", "notes.txt/m.afm"], "not a writable directory"),
        ([*TRAIN, "--model", "dangling.afm"], "not a writable directory"),
        ([*TRAIN, "--model", "models/"], "is a directory"),
        ([*TRAIN, "--checkpoint_dir", "notes.txt/run"], "not a writable directory"),
        ([*TRAIN, "--logdir", "notes.txt"], "not a writable directory"),
        ([*PREDICT, "--output", "m.afm"], "is a model"),
        (["demo", "--output", "checkpoint.afm"], "is a checkpoint"),
        (["demo", "--output", "log.xlsx"], "end the name in .csv"),
    ],
)
def test_a_bad_destination_is_refused_before_a_row_is_read(afm, argv, cause):
    Path("log.csv").write_text("")
    Path("notes.txt").write_text("mine")
    archive.write("checkpoint.afm", "checkpoint", {}, {})
    Path(shutil.copy("m.afm", "locked.afm")).chmod(0o444)
    Path("dangling.afm").symlink_to("gone/m.afm")
    before = read_files()
    assert cause in afm.error(*argv)
    assert read_files() == before


def test_save_leaves_a_read_only_file():
    Path("m.afm").chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        load("m.afm").save("m.afm")


@pytest.mark.parametrize("size", [0, 500])
def test_an_empty_file_or_a_truncated_model_is_replaced(afm, size):
    os.truncate("m.afm", size)
    afm(*TRAIN, "--model", "m.afm")
    assert load("m.afm").epoch == 2


@pytest.fixture
def terminate():
    def fail_on_signal(*_):
        pytest.fail("SIGTERM would have ended the process")

    before = signal.signal(signal.SIGTERM, fail_on_signal)
    yield lambda *_: signal.raise_signal(signal.SIGTERM)
    assert signal.signal(signal.SIGTERM, before) is fail_on_signal


def test_sigterm_saves_the_best_model_even_if_another_follows(monkeypatch, terminate):
    monkeypatch.setattr(Checkpoint, "on_epoch_end", terminate)
    monkeypatch.setattr(os, "fsync", terminate)
    assert main([*TRAIN, "--model", "m.afm", "--checkpoint_dir", "run"]) == 130
    assert load("m.interrupted.afm").predict(LOG).shape == (12,)


def test_sigterm_during_a_write_leaves_all_as_it_was(monkeypatch, terminate):
    Path("out.csv").write_text("previous")
    before = read_files()
    monkeypatch.setattr(os, "fsync", terminate)
    assert main([*PREDICT, "--output", "out.csv"]) == 130
    assert read_files() == before


def test_formulas_stay_text_and_numbers_stay_numbers(afm):
    formulas = ["=1+1", "@SUM(A1)", "-2+3", "+cmd|x", " =A1", "\t=A1"]
    others = ["-3", "+1.5e-3", "-1,200.50 €", "-", "a=b", ""]
    LOG.assign(**{"=id": formulas + others}).to_csv("log.csv", index=False)
    written = [row[0] for row in csv.reader(io.StringIO(afm(*PREDICT, "--keep", "=id")))]
    assert written == ["'=id", *(f"'{cell}" for cell in formulas), *others]


def test_a_carriage_return_starts_no_row():
    write_table([pd.DataFrame({"note": pd.Categorical(["a\r=1+1", "=2"]), "n": [-1, 2]})], "out.csv")
    assert pd.read_csv("out.csv").to_dict("list") == {"note": ["a\r=1+1", "'=2"], "n": [-1, 2]}


def test_parquet_output_has_every_chunk_and_cells_unchanged(afm, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_ROWS", 5)
    table = LOG.assign(note=["=1+1"] * 5 + list("abcdefg"))
    table.to_csv("log.csv", index=False)
    afm(*PREDICT, "--keep", "size", "note", "--output", "out.PARQUET")
    expected = table[["size", "note"]].assign(prediction=load("m.afm").predict_proba(LOG)[:, 1])
    pd.testing.assert_frame_equal(pd.read_parquet("out.PARQUET"), expected, atol=1e-6)


def test_parquet_columns_are_kept_whatever_each_chunk_holds(afm, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_ROWS", 5)
    kept = LOG.assign(price=[Decimal("1.50")] * 6 + [Decimal("1200.25")] * 6, kind=pd.Categorical(list("abc") * 4))
    kept.to_parquet("log.parquet")
    afm("predict", "--model", "m.afm", "--data", "log.parquet", "--keep", "price", "kind", "--output", "out.pq")
    assert pd.read_parquet("out.pq")[["price", "kind"]].to_dict("list") == kept[["price", "kind"]].to_dict("list")


@pytest.mark.parametrize("name", ["out.tsv.gz", "out.csv.bz2", "out.csv.xz"])
def test_the_name_picks_separator_and_compression(name):
    write_table([LOG[:5], LOG[5:]], name)
    pd.testing.assert_frame_equal(pd.read_csv(name, sep="\t" if "tsv" in name else ","), LOG)


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        (r"C:\data\x.csv", r"C:\data\x.csv"),
        (r'"C:\my data\new.csv"', r"C:\my data\new.csv"),
        (r"\\server\share\*.csv", r"\\server\share\*.csv"),
        ("..\\logs\\", "..\\logs\\"),
        (r"C:\\data\\x.csv", r"C:\data\x.csv"),
        (r"my\ log.csv", "my log.csv"),
    ],
)
def test_backslashes_in_a_file_of_flags(argument, expected):
    Path("flags").write_text(f"--train {argument}\n--label y  # it's the last\n")
    args = arguments.parse_arguments(["@flags"])
    assert (args.train, args.label) == ([expected], "y")


def test_a_full_temporary_directory_gives_one_line(afm, monkeypatch, recwarn):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: Path("/dev/full").open("w+b"))  # noqa: SIM115
    error = afm.error(*TRAIN)
    gc.collect()  # pytest reports an exception in a finalizer as a warning
    assert tempfile.gettempdir() in error and "No space left on device" in error and "TMPDIR" in error
    assert not recwarn


def test_control_characters_are_escaped_on_a_terminal_and_kept_in_a_pipe(afm, monkeypatch):
    cell, escaped = "\x1b]0;title\x07\x9b", r"\x1b]0;title\x07\x9b"
    assert f"{escaped}.csv" in afm.error("predict", "--model", "m.afm", "--data", f"{cell}.csv")
    LOG.assign(note=cell).to_csv("log.csv", index=False)
    assert afm(*PREDICT, "--keep", "note").count(cell) == len(LOG)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    for flags in [], ["--output", "/dev/stdout"]:
        assert afm(*PREDICT, "--keep", "note", *flags).count(escaped) == len(LOG)


@pytest.mark.parametrize("largest", [9_999_999_999.5, 123_456_789_012.0])
def test_floats_keep_their_value_their_decimal_point_and_the_digits_of_a_long_id(tmp_path, largest):
    numbers = [1.0, -2.0, 0.1 + 0.2, 1e-9, np.nan, largest]
    write_table([pd.DataFrame({"row": range(6), "number": numbers}, index=range(6, 0, -1))], str(tmp_path / "out.csv"))
    cells = [line.split(",")[1] for line in (tmp_path / "out.csv").read_text().splitlines()[1:]]
    assert cells[:3] == ["1.0", "-2.0", "0.30000000000000004"] and float(cells[3]) == 1e-9
    assert cells[4:] == ["", repr(largest)]
