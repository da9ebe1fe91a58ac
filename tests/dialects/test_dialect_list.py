import tailrace
from scripts import dialect_list
from tests.corpus import needs_corpus
from tests.dialect_detection.templates import load_dialect_index


def test_dialect_table_matches_registry():
    assert dialect_list.PAGE.read_text(encoding="utf-8") == dialect_list.render_page(), "run scripts/dialect_list.py"


@needs_corpus
def test_dialects_listed_as_template_verified_have_templates():
    names = {dialect.name for dialect in tailrace.all_dialects()}
    claimed = {name for name in names if dialect_list.get_dialect_source(name) == "template"}
    assert claimed == set(load_dialect_index().values()) - {"none"}
