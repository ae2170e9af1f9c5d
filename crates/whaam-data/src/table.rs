//! Delimited text tables, as people save them.

use std::collections::BTreeMap;

use csv::StringRecord;
use whaam_ir::{DType, Error, Result, Tensor, bail, ensure, error};

use crate::Array;
use crate::number::DecimalMark;

/// Later ones win a tie, because commas also turn up inside numbers.
const DELIMITERS: [u8; 4] = *b",|;\t";
/// How many rows decide the delimiter and the position of the header.
const SAMPLED_ROWS: usize = 100;

/// A header and rows of cells. Cells are trimmed, and blank rows and titles are left out.
pub struct Table {
    header: Vec<String>,
    /// Each with its line in the file.
    rows: Vec<(usize, StringRecord)>,
    mark: DecimalMark,
}

/// The rows that are not blank, each with its line.
fn records(text: &str, delimiter: u8) -> impl Iterator<Item = (usize, StringRecord)> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).trim(csv::Trim::All);
    // The reader's own count of lines misses those that end in a lone carriage return.
    let (mut line, mut counted) = (1, 0);
    // Reading text from memory with any number of fields cannot fail.
    let rows = builder.from_reader(text.as_bytes()).into_records().flatten().map(move |record| {
        let start = record.position().map_or(counted, |position| position.byte() as usize);
        let start = text.len() - text[start..].trim_start_matches(['\r', '\n']).len();
        let skipped = &text[std::mem::replace(&mut counted, start)..start];
        line += skipped.matches(['\r', '\n']).count() - skipped.matches("\r\n").count();
        (line, record)
    });
    rows.filter(|(_, record)| filled(record) > 0)
}

fn filled(record: &StringRecord) -> usize {
    record.iter().filter(|cell| !cell.is_empty()).count()
}

/// The commonest of `counts`, and how often it occurs.
fn commonest(counts: impl Iterator<Item = usize>) -> (usize, usize) {
    let mut tally = BTreeMap::<usize, usize>::new();
    counts.for_each(|count| *tally.entry(count).or_default() += 1);
    tally.into_iter().max_by_key(|&(_, times)| times).unwrap_or_default()
}

/// The delimiter that cuts the most rows into equally many cells.
fn delimiter(text: &str) -> u8 {
    let agreement = |&delimiter: &u8| {
        let widths = records(text, delimiter).take(SAMPLED_ROWS).map(|(_, record)| record.len());
        commonest(widths.filter(|&width| width > 1)).1
    };
    DELIMITERS.into_iter().max_by_key(agreement).unwrap_or(b',')
}

fn same_name(a: &str, b: &str) -> bool {
    let words = |name: &str| name.split_whitespace().map(str::to_lowercase).collect::<Vec<_>>();
    words(a) == words(b)
}

impl Table {
    /// Reads a table. Without an `encoding` or a byte-order mark it must be UTF-8.
    pub fn parse(bytes: &[u8], encoding: Option<&str>) -> Result<Self> {
        let label = encoding.unwrap_or("utf-8");
        let encoding = encoding_rs::Encoding::for_label(label.as_bytes());
        let (text, used, is_invalid) =
            encoding.ok_or_else(|| error!(Options, "unknown encoding '{label}'"))?.decode(bytes);
        let name = used.name();
        ensure!(
            !is_invalid && !text.contains('\0'),
            Data,
            "it is not {name} text; name its encoding, such as windows-1252"
        );

        let mut rows: Vec<_> = records(&text, delimiter(&text)).collect();
        // A title has far fewer cells than the rows below it.
        let (usual, _) =
            commonest(rows.iter().take(SAMPLED_ROWS).map(|(_, record)| filled(record)));
        let Some(first) = rows.iter().position(|(_, record)| 2 * filled(record) > usual) else {
            bail!(Data, "the table is empty");
        };
        let (line, header) = rows.drain(..=first).next_back().unwrap_or_default();
        let has_names =
            header.iter().any(|cell| !cell.is_empty() && DecimalMark::Comma.read(cell).is_err());
        ensure!(
            has_names,
            Data,
            "line {line} holds only numbers; expected a header row that names the columns"
        );
        ensure!(!rows.is_empty(), Data, "the table has a header but no rows");
        for (line, record) in &rows {
            let (found, expected) = (record.len(), header.len());
            let fits = record.iter().skip(expected).all(str::is_empty)
                && header.iter().skip(found).all(str::is_empty);
            ensure!(fits, Data, "line {line} has {found} cells, but the header has {expected}");
        }
        let mark = DecimalMark::of(rows.iter().flat_map(|(_, record)| record));
        Ok(Self { header: header.iter().map(String::from).collect(), rows, mark })
    }

    /// The names of the columns. One without a name, such as a row number, is left out.
    pub fn names(&self) -> Vec<&str> {
        self.header.iter().map(String::as_str).filter(|name| !name.is_empty()).collect()
    }

    /// The line of each row in the file.
    pub fn lines(&self) -> Vec<usize> {
        self.rows.iter().map(|row| row.0).collect()
    }

    /// The position of the column called `name`, whatever its letter case and spacing.
    pub fn column(&self, name: &str) -> Result<usize> {
        let matching = |matches: &dyn Fn(&str) -> bool| {
            (0..self.header.len()).filter(|&at| matches(&self.header[at])).collect::<Vec<_>>()
        };
        let exact = matching(&|own| own == name);
        match if exact.is_empty() { matching(&|own| same_name(own, name)) } else { exact }[..] {
            [only] => Ok(only),
            [] => {
                let names = self.names();
                let shown = if names.len() > 12 {
                    [&names[..8], &["..."], &names[names.len() - 3..]].concat()
                } else {
                    names
                };
                bail!(Data, "there is no column '{name}'; found {}", shown.join(", "))
            }
            _ => bail!(Data, "more than one column is called '{name}'"),
        }
    }

    /// The name of the column at `position`.
    pub fn name(&self, position: usize) -> &str {
        &self.header[position]
    }

    fn bad_cell(&self, line: usize, column: usize, why: &str) -> Error {
        error!(Data, "line {line}, column '{}': {why}", self.header[column])
    }

    /// These columns as float64 numbers, of shape `[rows, columns]`.
    pub fn numbers(&self, columns: &[usize]) -> Result<Tensor> {
        let mut numbers = Vec::with_capacity(self.rows.len() * columns.len());
        for (line, record) in &self.rows {
            for &column in columns {
                numbers.push(
                    self.mark
                        .read(&record[column])
                        .map_err(|why| self.bad_cell(*line, column, &why))?,
                );
            }
        }
        Tensor::from_floats(DType::F64, &[self.rows.len(), columns.len()], numbers)
    }

    /// One column as text.
    pub fn text(&self, column: usize) -> Result<Vec<String>> {
        let read = |(line, record): &(usize, StringRecord)| match &record[column] {
            "" => Err(self.bad_cell(*line, column, "the cell is empty")),
            text => Ok(text.into()),
        };
        self.rows.iter().map(read).collect()
    }

    /// One column as numbers if most of it is numbers, so that a stray word there is reported.
    pub fn numbers_or_text(&self, column: usize) -> Result<Array> {
        let is_number =
            |cell: &str| self.mark.read(cell).is_ok() || DecimalMark::Comma.read(cell).is_ok();
        match 2 * self.rows.iter().filter(|(_, record)| is_number(&record[column])).count()
            > self.rows.len()
        {
            true => Ok(Array::Numbers(self.numbers(&[column])?.reshaped(&[self.rows.len()])?)),
            false => self.text(column).map(Array::Text),
        }
    }
}
