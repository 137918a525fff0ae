import pytest

from frugalconv.data import DataSchema
from frugalconv.data.formats import tables


@pytest.mark.parametrize("irregular_line", ["", ",,", "a,b,label", '"1.5",2,x', "1.5,2,x,", "−1.5,2,x"])
def test_plain_lines_and_parsed_rows_join_without_loss(tmp_path, monkeypatch, irregular_line):
    monkeypatch.setattr("frugalconv.data.formats.csv_reader.CHUNK_CELLS", 12)
    lines = ["a,b,label", *(f"{index}.25, {index % 3}, y " for index in range(20))]
    lines.insert(11, irregular_line)
    (path := tmp_path / "table.csv").write_text("\n".join(lines), encoding="utf-8")
    table = tables.open_signal_table(path, DataSchema())
    expected_lines, rows = zip(*table.iterate_rows(), strict=True)
    chunks = list(tables.iterate_rows(table, DataSchema(), [1, 0], [2]))
    assert len(chunks) > 2
    assert [line for chunk in chunks for line in chunk[0]] == list(expected_lines)
    expected = [[float(row[1]), float(row[0].replace("−", "-"))] for row in rows]
    assert [values for chunk in chunks for values in chunk[1].tolist()] == expected
    assert [cell for chunk in chunks for cell in chunk[2][0]] == [row[2] for row in rows]
    assert tables.read_text_columns(table, [2]) == {2: [row[2] for row in rows]}
