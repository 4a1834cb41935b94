"""The manual's Python examples print what the page shows, and its `afm` commands run."""

import doctest
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from afm_tf1.demo import demo_clicks

ROOT = Path(__file__).parent.parent
PAGES = [
    "README.md",
    *(f"docs/{name}.md" for name in ("tutorial", "changing-the-model", "python", "explain", "recommend", "positives")),
]
# A python block, and the text block that follows it with no prose between. In the text, "..." stands for anything.
EXAMPLE = re.compile(r"^```python\n(?P<code>.*?)^```\s*(?:^```text\n(?P<shown>.*?)^```)?", re.MULTILINE | re.DOTALL)
ROW_COUNT = 300
NO_SEARCH = ["--epoch", 1, "--l2_reg", 4, "--l2_linear", 1, "--temperature", 1]


@pytest.mark.parametrize("page", PAGES)
def test_the_blocks_run_in_order_and_print_what_is_shown(page, tmp_path, monkeypatch, capsys):
    text = (ROOT / page).read_text(encoding="utf-8")
    examples = list(EXAMPLE.finditer(text))
    assert examples
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", "1")  # so that the tutorial's own setting is undone afterwards
    namespace = {"__name__": "__main__"}
    for example in examples:
        lines_above = text.count("\n", 0, example.start("code"))  # so that a traceback points into the page
        exec(compile("\n" * lines_above + example["code"], ROOT / page, "exec"), namespace)
        printed, expected_output = capsys.readouterr().out, example["shown"]
        if expected_output is not None:
            matches = doctest.OutputChecker().check_output(expected_output, printed, doctest.ELLIPSIS)
            assert matches, f"{page}, line {lines_above}, shows\n{expected_output}but prints\n{printed}"


def test_the_chinese_tutorial_has_the_same_blocks():
    english, chinese = (
        re.findall(r"^```.*?^```", (ROOT / "docs" / name).read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
        for name in ("tutorial.md", "tutorial.zh.md")
    )
    assert english and chinese == english


def find_commands(page):
    """The arguments of each `afm` line in the page's shell blocks, except those that open a port."""
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    return [shlex.split(x, comments=True)[1:] for x in lines if re.match("afm (?!serve|.*--distributed)", x)]


def write_example_inputs():
    """Small simulated files, under the names that the commands use."""
    row = np.arange(ROW_COUNT)
    log = demo_clicks(ROW_COUNT)[["click", "city", "device"]].assign(user=row % 10, time=row // 10)
    for path in "clicks.csv", "clicks.csv.gz", "valid.csv", "test.csv", "day2.csv", "logs/day1.csv.gz":
        Path(path).parent.mkdir(exist_ok=True)
        log.to_csv(path, index=False)
    log.assign(id=row).drop(columns="click").to_csv("new.csv", index=False)
    log.assign(day=row % 2, shop="a").to_parquet("clicks", partition_cols=["day", "shop"])
    log.assign(price=row / 8).to_csv("export.csv", sep=";", decimal=",", encoding="cp1252", index=False)
    for path in "day0.tsv", "day_0.tsv":
        log.assign(a=0, b=0, c=row).to_csv(path, sep="\t", header=False, index=False)
    sparse_rows = pd.Series([f"{i % 2} {i % 4}:1 {4 + i % 3}:1" for i in row])
    for path in "a.libfm.gz", "b.libfm.gz", "train.libfm":
        sparse_rows.to_csv(path, header=False, index=False)
    ratings = pd.DataFrame({"user": row % 10, "item": row % 31, "rating": row % 5}).head(100)
    ratings.to_csv("train.csv", index=False)
    ratings[["user"]].drop_duplicates().to_csv("users.csv", index=False)
    ratings[["item"]].drop_duplicates().assign(title="simulated").to_csv("items.csv", index=False)


def run_commands(afm, commands, training_flags):
    """Each command must succeed, and write its `--output`. A file from `afm demo` is shortened to save time."""
    write_example_inputs()
    if any("ratings.afm" in arguments for arguments in commands):
        afm("--train", "train.csv", "--label", "rating", "--model", "ratings.afm", *NO_SEARCH)
    for arguments in commands:
        afm(*arguments, *training_flags if arguments[0].startswith("--") else ())
        if "--output" in arguments:
            output = Path(arguments[arguments.index("--output") + 1])
            assert output.exists()
            if arguments[0] == "demo":
                pd.read_csv(output).head(ROW_COUNT).to_csv(output, index=False)


def test_the_readmes_commands_run(afm):
    run_commands(afm, find_commands(ROOT / "README.md"), training_flags=[])
    assert len(Path("scores.csv").read_text().splitlines()) == len(Path("clicks.csv").read_text().splitlines())
    assert "<svg" in Path("report.html").read_text(encoding="utf-8") and Path("serving/1/saved_model.pb").exists()


@pytest.mark.parametrize(
    "page",
    [page for page in sorted(ROOT.glob("docs/*.md")) if page.name != "benchmarks.md" and find_commands(page)],
    ids=lambda page: page.name,
)
def test_the_manuals_commands_run(afm, page):
    """benchmarks.md needs public data sets. A new file name in a command needs a line in `write_example_inputs`."""
    run_commands(afm, find_commands(page), NO_SEARCH)
    if page.name == "serving.md":  # its Python blocks read the files that its commands write
        for example in EXAMPLE.finditer(page.read_text(encoding="utf-8")):
            exec(example["code"], {})
