from tailrace.cli import main
from tailrace.dialects.registry import all_dialects


def test_lists_every_dialect_with_its_aliases(capsys):
    assert main(["dialects"]) == 0
    rows = dict(line.partition(" ")[::2] for line in capsys.readouterr().out.splitlines()[1:])
    assert rows.keys() == {dialect.name for dialect in all_dialects()}
    assert "qwen3_xml" in rows["qwen3-coder"]
