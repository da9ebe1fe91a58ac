"""The corpus's chat templates, with the dialect and special tokens that its index gives each."""

import csv
from functools import cache

from tailrace.templates.template import ChatTemplate
from tests.corpus import CORPUS


@cache
def load_index_row(name):
    with open(CORPUS / "templates/INDEX.tsv", encoding="utf-8", newline="") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        return next(row for row in rows if row["file"] == f"{name}.jinja")


@cache
def load_corpus_template(name):
    row = load_index_row(name)
    source = (CORPUS / "templates" / row["file"]).read_text(encoding="utf-8")
    return ChatTemplate(source, bos_token=row["bos_token"], eos_token=row["eos_token"])
