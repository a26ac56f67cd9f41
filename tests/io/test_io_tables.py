"""Text tables as spreadsheets, pandas, R and scanners export them."""

import pytest

from torchhk.io import read_shape

POINTS = [[1289.15, -43.5, 0.125], [0.5, 8, 17.5], [-5, 9.25, 2e-3]]
MINIMAL_CSV = "1289.15,-43.5,0.125\n0.5,8,17.5\n-5,9.25,2e-3\n"


def format_rows(template):
    """Return `template` formatted once for each point, with its three coordinates and its index `i`."""
    return "".join(template.format(*row.split(","), i=i) + "\n" for i, row in enumerate(MINIMAL_CSV.split()))


@pytest.fixture
def parse_table(tmp_path):
    """Return a function that writes `text` to a file, and reads back its points and normals as lists."""

    def write_and_read(text, suffix="csv", columns=None, encoding="utf-8"):
        (tmp_path / f"a.{suffix}").write_bytes(text.encode(encoding))
        shape = read_shape(tmp_path / f"a.{suffix}", columns=columns)
        return shape.points.tolist(), None if shape.normals is None else shape.normals.tolist()

    return write_and_read


TABLE_VARIANTS = {
    "minimal": MINIMAL_CSV,
    "bom and crlf": "\ufeff" + MINIMAL_CSV.replace("\n", "\r\n"),
    "header": "\ufeffx,y,z\n" + MINIMAL_CSV,
    "other names": "east,north,up\n" + MINIMAL_CSV,
    "letters": "a,b,c\n" + MINIMAL_CSV,
    "title and units": "Survey of 3 May 2024,,\n\nX (m),Y (m),Z (m)\nm,m,m\n" + MINIMAL_CSV,
    "dashes as units": "x,y,z\n-,-,-\n" + MINIMAL_CSV,
    "title only": "Survey,2024,\n" + MINIMAL_CSV,
    "blank rows": "\n" + MINIMAL_CSV.replace("\n", "\n,,\n\n"),
    "comments": "# made on 1 2 3\n# x y z\n" + format_rows("{} {} {}") + "# end\n",
    "cloudcompare": "//X,Y,Z,R,G,B\n3\n" + format_rows("{},{},{},255,0,0"),
    "semicolons": format_rows("{};{};{}"),
    "decimal commas": "X;Y;Z\n" + format_rows("{};{};{}").replace(".", ","),
    "decimal commas and spaces": format_rows("{} {} {}").replace(".", ","),
    "quoted decimal commas": format_rows('"{}","{}","{}"').replace(".", ","),
    "tabs": format_rows("{}\t{}\t{}"),
    "aligned": "X [m]  Y [m]  Z [m]\n" + format_rows("  {:>9} {:>9}\t{:>9} "),
    "padded": format_rows("{} , {} , {}"),
    "margins": format_rows(",{},{},{},"),
    "reordered": "red,z,name,x,y\n" + format_rows('255,{2},"a, b",{0},{1}'),
    "attributes beside other names": "id,east,north,up,r,g,b\n" + format_rows("{i},{},{},{},1,2,3"),
    "empty remarks": "x,y,z,remark\n" + format_rows("{},{},{},"),
    "row labels": ",x,y,z\n" + format_rows("{i},{},{},{}"),
    "minus signs": MINIMAL_CSV.replace("-43", "\N{MINUS SIGN}43"),
    "totals": "name,x,y,z\n" + format_rows("P{i},{},{},{}") + "Total,1284.65,-26.25,17.627\n",
    "totals in a coordinate": MINIMAL_CSV + "TOTAL:,-26.25,17.627\n",
    "subtotals": MINIMAL_CSV.replace("\n0.5", "\nNorth Total,-43.5,0.125\n0.5"),
    "statistics": "id x y z\n" + format_rows("{i} {} {} {}") + "Sum 1 2 3\nmean 4 5 6\n",
    "a column of totals": "x,y,z,total\n" + format_rows("{},{},{},7"),
    "classes named as statistics": "x,y,z,kind\n" + format_rows("{},{},{},max"),
    "a total station": "name,x,y,z\n" + format_rows("P{i},{},{},{}").replace("P2", "Total station"),
    "quoted line breaks": 'x,y,z,"long\nname"\n' + format_rows('{},{},{},"a\n\n# 1,2,3\n""b"""'),
    "quoted line breaks and spaces": "name x y z\n" + format_rows('"a\nb" {} {} {}'),
    "inch marks": "x,y,z,pipe\n" + format_rows('{},{},{},5" steel'),
    "write.table": '"x" "y" "z"\n' + format_rows('"{i}7" {} {} {}'),
    "write.table without quotes": "x\ty\tz\n" + format_rows("P{i}\t{}\t{}\t{}"),
    "names that resemble numbers": "x,y,z,Na,2020\n" + format_rows("{},{},{},1,2"),
    "numbers in remarks": "x,y,z,remark\n" + format_rows("{},{},{},ok").replace("ok", "see" + " 1" * 10, 1),
    "pandas array": ",0,1,2\n" + format_rows("{i},{},{},{}"),
}


@pytest.mark.parametrize("name", TABLE_VARIANTS)
@pytest.mark.parametrize("suffix", ["csv", "xyz"])
def test_table_variants_give_the_same_points(parse_table, name, suffix):
    assert parse_table(TABLE_VARIANTS[name], suffix) == (POINTS, None)


def test_cp1252_is_read_and_utf16_is_rejected(parse_table):
    assert parse_table("Höhenmodell\nx,y,z\n" + MINIMAL_CSV, encoding="cp1252")[0] == POINTS
    with pytest.raises(ValueError, match="read as UTF-8 text"):
        parse_table(MINIMAL_CSV, encoding="utf-16")


def test_unnamed_scan_columns_start_with_the_coordinates(parse_table):
    assert parse_table(format_rows("{} {} {} 1 0 0"), "xyz") == (POINTS, None)
    assert parse_table(format_rows("{} {} {} 0 0.6 -0.8"), "xyz") == (POINTS, [[0, 0.6, -0.8]] * 3)
    assert parse_table(("3\n" + format_rows("{} {} {} -1035 97 59 38")) * 2, "pts") == (POINTS * 2, None)


@pytest.mark.parametrize("missing_value", ["nan", "NaN", "NA", "", "-nan(ind)", "1.#QNAN"])
@pytest.mark.parametrize("row_index", [0, 2, 3])
def test_missing_points_keep_their_rows(parse_table, missing_value, row_index):
    rows = MINIMAL_CSV.split()
    rows.insert(row_index, ",".join([missing_value] * 3))
    points, _ = parse_table(",x,y,z\n" + "".join(f"{i},{row}\n" for i, row in enumerate(rows)))
    assert str(points.pop(row_index)) == "[nan, nan, nan]" and points == POINTS


def test_a_scan_with_a_missing_point_keeps_its_other_normals(parse_table):
    points, normals = parse_table("nan " * 6 + "\n" + format_rows("{} {} {} 0 0.6 -0.8"), "xyz")
    assert (points[1:], normals[1:]) == (POINTS, [[0, 0.6, -0.8]] * 3)


@pytest.mark.parametrize(("cell", "other_cell"), [("532.000", "7"), ("0", "7"), ("532", "0.125"), ("532", "7.25")])
def test_three_decimals_are_read_where_they_cannot_be_thousands(parse_table, cell, other_cell):
    assert parse_table(f"1.407;{other_cell}\n{cell};8\n")[0] == [[1.407, float(other_cell)], [float(cell), 8]]


def test_a_comma_before_a_space_is_a_delimiter(parse_table):
    assert parse_table("1.125, 2.250, 3\n4.375, 5.500, 6, \n")[0] == [[1.125, 2.25, 3], [4.375, 5.5, 6]]


def test_last_point_inside_the_bounding_box_is_not_a_total(parse_table):
    assert len(parse_table("1,0,0\n0,1,0\n0,0,1\n1,1,1\n")[0]) == len(parse_table("inf,0,0\n" + MINIMAL_CSV)[0]) == 4


def test_named_normals_are_returned_only_with_xyz_in_order(parse_table):
    text = "nx,ny,nz,x,y,z\n" + format_rows("0,0,1,{},{},{}")
    assert parse_table(text) == parse_table(text, columns=["x", "y", "z"]) == (POINTS, [[0, 0, 1]] * 3)
    assert parse_table(text, columns=["z", "y", "x"]) == ([row[::-1] for row in POINTS], None)


def test_two_coordinate_columns_give_planar_points(parse_table):
    planar = [row[:2] for row in POINTS]
    assert parse_table(format_rows("{},{}"))[0] == parse_table("x,y,intensity\n" + MINIMAL_CSV)[0] == planar


def test_columns_are_selected_by_name_or_index(parse_table):
    text = ",Mass (kg),b,c,d\n" + format_rows("{i},{},{},{},7")
    assert parse_table(text, columns="all")[0] == [[*row, 7] for row in POINTS]
    assert parse_table(text, columns=["mass", 3, -1])[0] == [[row[0], row[2], 7] for row in POINTS]


@pytest.mark.parametrize(
    ("text", "suffix"),
    [
        (format_rows("{},{},{},1,2,3"), "csv"),
        (format_rows("{} {} {} 1"), "txt"),
        (format_rows("{} {} {}" + " 1" * 8), "xyz"),
        ("".join(f"{i} 0.5 1.5 2.5\n" for i in range(5)), "xyz"),
        ("x,y,z,w\n" + format_rows("{},{},{},1"), "csv"),
        ("a,b,c,d\n" + format_rows("{},{},{},1"), "csv"),
        ("x,y,height\n" + MINIMAL_CSV, "csv"),
        ("x,x,y\n" + MINIMAL_CSV, "csv"),
        ("r,g,b\n" + MINIMAL_CSV, "csv"),
        ("nx,ny,nz\n" + MINIMAL_CSV, "csv"),
    ],
)
def test_ambiguous_tables_name_the_remedy(parse_table, text, suffix):
    with pytest.raises(ValueError, match='columns="all"'):
        parse_table(text, suffix)
    assert parse_table(text, suffix, "all")[0][-1] == [
        float(v) for v in text.splitlines()[-1].replace(",", " ").split()
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y,z\n", "no points"),
        ("19\n", "not clear which"),
        (MINIMAL_CSV + "1,2", "line 4 has 2 columns where others have 3"),
        (MINIMAL_CSV + "1,2,3,4", "line 4 has 4 columns where others have 3"),
        (MINIMAL_CSV + "1,,3", "line 4 has a missing"),
        (MINIMAL_CSV + "1,2.5\0\x0075,3", "line 4 has a missing or unreadable number in column 1"),
        ("x,y,z\n5,\n" + MINIMAL_CSV, "line 2 has 2 columns"),
        (format_rows("{},,{}"), "line 1 has a missing"),
        ("n/a,n/a,3\n" + MINIMAL_CSV, "line 1 has a missing or unreadable"),
        ("#DIV/0!,2,3\n" + MINIMAL_CSV, "line 1 has a missing or unreadable"),
        (MINIMAL_CSV + "1284.65,-26.25,17.627\n", "line 4 is the sum of the rows above"),
        (format_rows("P{i},{},{},{}").join(["name,x,y,z\n", "Summe,1284.65,-26.25,17.63"]), "line 5 is the sum"),
        ("name,x,y,z\n" + format_rows("P{i},{},{},{}").replace("P1", "Total"), "line 3 is labelled as a total"),
        ("lon,lat,alt\n" + MINIMAL_CSV, "degrees, not lengths"),
        ("name,x,y,z\n" + format_rows("P{i},{},{},{}") + "by Ann,,,", "line 5 has a missing"),
        ("4\n" + MINIMAL_CSV, "declares 4 points, but holds 3"),
        ("0,1,2\n1.5,2.5,3.5\n", "line 1 may be column numbers"),
        ("x,y,z\n" + MINIMAL_CSV.replace(".", ",").split()[0], "line 1 names 3 columns, but the rows have 6"),
        ("1,234;5;6\n7;8,500;9\n", "'1,234' on line 1 may mark decimals or thousands"),
        ("1;2;3\n1.289,15;5;6\n", "'1.289,15' on line 2 may mark decimals or thousands"),
        pytest.param('"' + "x" * 200_000, "line 1 opens a quoted cell", id="oversized unterminated quote"),
        ("x,y,z,name\n" + format_rows("{},{},{},P").replace("P", '"P', 1), "line 2 opens a quoted cell"),
        ("name,x,y,z\n" + format_rows('"P\n{i}",{},{},{}') + "Q,1,a,3", "line 8 .* in column 'y': 'a'"),
        ("name,x,y,z\nQ,,,3\n" + format_rows("P{i},{},{},{}"), "line 2 has a missing"),
        ("x,y,z\nn.d.,n.d.,3\n" + MINIMAL_CSV, "line 2 has a missing"),
        ("x y z\n" + format_rows("{} {} {} 7"), "line 1 names 3 columns, but the rows have 4"),
        ("x;y;z\n1.407;7;3\n532;8;4\n", "line 3 has '532' in a column whose points may mark decimals or thousands"),
        ("x;y;z\n1,5;2.5;3\n2,5;3.5;4\n", "'1,5' on line 2 may mark decimals or thousands"),
    ],
)
def test_corrupt_table_errors_name_the_cause(parse_table, text, message):
    with pytest.raises(ValueError, match=message):
        parse_table(text)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["x", "q"], "'q' does not select one of its 3 columns, named x, y, z"),
        ([0, 3], "3 does not select"),
        ([0, "x"], "distinct"),
        ([], "distinct"),
        ("xyz", 'must be "all" or a list'),
    ],
)
def test_invalid_columns_raise(parse_table, columns, message):
    with pytest.raises(ValueError, match=message):
        parse_table("x,y,z\n" + MINIMAL_CSV, columns=columns)
