//! Tables as people save them give the clean table's numbers, or a message that names the cause.

use serde_json::json;
use whaam_data::Table;
use whaam_ir::{Result, Tensor};

/// What training would get from a table with the columns "größe", "net weight" and "label".
#[derive(Debug)]
struct Examples {
    features: Vec<f64>,
    labels: Tensor,
}

fn read(bytes: &[u8], encoding: Option<&str>) -> Result<Examples> {
    let table = Table::parse(bytes, encoding)?;
    let features = table.numbers(&[table.column("größe")?, table.column("net weight")?], None)?;
    let label = table.column("label")?;
    let labels = if table.is_numeric(label)? {
        table.numbers(&[label], None)?
    } else {
        table.text(label)?
    };
    Ok(Examples { features: features.whole()?.floats(), labels: labels.whole()? })
}

#[test]
fn every_dialect_gives_the_same_table() {
    let clean = "größe,net weight,label\n1.5,-2,cat\n1234,0.125,dog\n";
    let utf16: Vec<u8> =
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin1: Vec<u8> = clean.chars().map(|character| character as u8).collect();
    let texts = [
        clean,
        "\u{feff}größe,net weight,label\r\n1.5,-2,cat\r\n1234,0.125,dog",
        "größe,net weight,label\r1.5,-2,cat\r1234,0.125,dog\r",
        "größe;net weight;label\n1,5;-2;cat\n1234;0,125;dog\n",
        "sep=;\ngröße;net weight;label;\n1,5;\u{2212}2;cat;\n1234;1,25E-1;dog;\n",
        "größe\tnet weight\tlabel\n1.5\t-2\tcat\n1234\t.125\tdog\n",
        "Animals,,\n,,\n Größe , Net  Weight ,LABEL\n\n\"1,5\", -2 ,cat\n,,\n1234,\"0,125\", dog\n",
        "größe,net weight,label\n1.5,-2,cat\n\"1,234.0\",0.125,dog\n",
        "größe;net weight;label\n1,5;-2;cat\n1.234,00;0,125;dog\n",
        "größe;net weight;label\n1,5;-2;cat\n1\u{a0}234;0,125;dog\n",
        ",label,net weight,größe\n0,cat,-2,1.5\n1,dog,0.125,1234\n",
    ];
    let expect_clean_table = |bytes: &[u8], encoding| {
        let examples = read(bytes, encoding).unwrap();
        assert_eq!(examples.features, [1.5, -2.0, 1234.0, 0.125]);
        assert_eq!(Vec::from_iter(examples.labels.texts()), ["cat", "dog"]);
    };
    for text in texts {
        expect_clean_table(text.as_bytes(), None);
    }
    expect_clean_table(&utf16, None);
    expect_clean_table(&latin1, Some("windows-1252"));
}

#[test]
fn what_cannot_be_read_is_named() {
    let cases = [
        ("\r\r1,,0\r", "line 3, column 'net weight': the cell is empty"),
        (
            "\r\n1,2,0\r\n1,NaN,0",
            "line 3, column 'net weight': expected a finite number, found 'NaN'",
        ),
        ("\n\"1,234\",2,0", "'1,234' is ambiguous"),
        ("\n1.234,\"2,5\",0", "'1.234' is ambiguous"),
        ("\n\"1,234\",0.5,\"2,5\"", "'1,234' is ambiguous"),
        ("\n\"1,234\",2,\"2,5\"", "'1,234' is ambiguous"),
        ("\n1.234,2,\"2,5\"", "'1.234' is ambiguous"),
        ("\n1,2,a\n\u{feff}größe,net weight,label\n1,2,a", "line 3 repeats the header"),
        ("\n[0.1 ... 0.9],2,a", "cut short"),
        ("\n\"[1,,2]\",2,a", "expected a list of numbers"),
        ("\n\"[1,5 2,5]\",2,a", "expected a list of numbers"),
        ("\n[1 2]],2,a", "expected a list of numbers"),
        ("\n1 23,2,0", "found '1 23'"),
        ("\n1,2,0\n1,2,0\n1,2", "line 4 has 2 cells, but the header has 3"),
        ("\n1,2,0\n1,2,1\n1,2,n/a", "line 4, column 'label'"),
        ("\n", "a header but no rows"),
        ("\n1,2,a\n1,2,\"b\n1,2,a\n", "line 3 opens a quote that is never closed"),
        ("\n[1],2,a\n\"[1, 2]\",2,a", "line 3, column 'größe': expected 1 numbers"),
    ];
    for (rows, expected) in cases {
        let message =
            read(format!("größe,net weight,label{rows}").as_bytes(), None).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    let whole_files: [(&[u8], _); 6] = [
        (b"", "empty"),
        (b"1,2\n3,4", "header"),
        (b"1.5,NA\n3,4", "expected a header row"),
        (b"5.1,3.5,setosa\n4.9,3.0,setosa", "expected a header row"),
        (b"gr\xf6\xdfe\n1", "encoding"),
        (b"a,b\n1,2", "no column"),
    ];
    for (bytes, expected) in whole_files {
        assert!(read(bytes, None).unwrap_err().to_string().contains(expected));
    }
}

#[test]
fn a_decimal_mark_is_settled_by_a_column_itself_and_then_by_those_read_with_it() {
    let cases = [
        ("1,250;0,5;a", [1.25, 0.5]),
        ("1.250;0.5;2,3", [1.25, 0.5]),
        ("1,250;0.5;a\n2,5;1;a", [1.25, 0.5]),
        ("1,250;0,5;0.5", [1.25, 0.5]),
    ];
    for (rows, expected) in cases {
        let text = format!("größe;net weight;label\n{rows}");
        assert_eq!(read(text.as_bytes(), None).unwrap().features[..2], expected, "{rows}");
    }
}

/// The header, and then each row's place and cells.
fn contents(table: &Table) -> Vec<Vec<String>> {
    let header = table.named_columns().into_iter().map(|column| table.name(column).to_string());
    let mut lines = vec![header.collect()];
    for row in 0..table.count() {
        let cells = table.with_row(row, |_, cells| Ok(cells.join("|")));
        lines.push(vec![table.locate(row).unwrap(), cells.unwrap()]);
    }
    lines
}

#[test]
fn rows_in_memory_give_the_table_of_their_json_lines_file() {
    let lines = [
        r#"{"size": 1.5, " label ": "cat"}"#,
        r#"{"size": null}"#,
        r#"{"tags": [1, 2], "size": 3, " label ": true}"#,
    ];
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("rows.jsonl");
    std::fs::write(&path, lines.join("\n")).unwrap();
    let expected = contents(&Table::open(&path, None).unwrap());
    assert_eq!(expected[0], ["size", "label", "tags"]);
    assert_eq!(expected[2], ["record 3", "3|true|[1,2]"]);

    let objects = lines.map(|line| serde_json::from_str(line).unwrap());
    assert_eq!(contents(&Table::from_json_rows(objects).unwrap()), expected);

    let header = ["size", " label ", "tags"].map(String::from);
    let rows = [
        vec![json!(1.5), json!("cat"), json!(null)],
        vec![json!(null), json!(null), json!(null)],
        vec![json!(3), json!(true), json!([1, 2])],
    ];
    assert_eq!(contents(&Table::from_cells(&header, rows).unwrap()), expected);
}

#[test]
fn rows_in_memory_must_fit_their_header() {
    let refusal = |header: [&str; 2], rows: Vec<Vec<serde_json::Value>>| {
        Table::from_cells(&header.map(String::from), rows).err().unwrap().to_string()
    };
    assert!(refusal(["a", "b"], vec![]).contains("the table is empty"));
    assert!(refusal(["a", "b"], vec![vec![json!(1)]]).contains("record 1 has 1 cells"));
    assert!(refusal(["a", "a"], vec![vec![json!(1), json!(2)]]).contains("more than one column"));
}
