//! Finds the header in a grid of cells, and checks the rows below it.
//!
//! CSV files and worksheets do not say which row names the columns. Often a title stands above it,
//! and sometimes there is none.

use whaam_ir::{Result, bail, ensure};

use super::gaps::is_missing;
use super::header::Header;
use super::number::{DecimalMark, MarkEvidence};
use super::rows::{Mode, SAMPLED_ROWS, TableBuilder};
use super::{SEPARATOR, Table};

/// A file with one text on each line has no header. A first line of more words suggests that.
const MOST_WORDS_IN_A_NAME: usize = 3;

/// Whether the file writes a row's empty cells, so that a row of another width is a damaged one.
#[derive(Clone, Copy, PartialEq)]
enum Widths {
    Equal,
    #[cfg(feature = "excel")]
    Any,
}

impl TableBuilder {
    /// Finishes the rows of delimited text.
    pub(super) fn finish_delimited(self) -> Result<Table> {
        self.finish_grid(Widths::Equal)
    }

    /// Finishes the rows of a worksheet, each of which ends at its last filled cell.
    #[cfg(feature = "excel")]
    pub(super) fn finish_sheet(self) -> Result<Table> {
        self.finish_grid(Widths::Any)
    }

    fn finish_grid(self, widths: Widths) -> Result<Table> {
        let mut table = self.finish_with_header(Vec::new())?;
        ensure!(table.count() > 0, Data, "the table is empty");
        table.is_grid = true;

        let header_row = find_header_row(&table)?;
        let header_place = table.locate(header_row)?;
        let has_title = header_row > usize::from(starts_with_delimiter_hint(&table)?);
        if has_title {
            let note =
                format!("{header_place} is taken for the header, and all above it for a title");
            table.notes.push(note);
        }
        let names = table.with_row(header_row, |_, cells| {
            Ok(cells.iter().map(|cell| cell.trim().to_string()).collect())
        })?;
        table.header = Header::new(names);
        table.first_record = header_row + 1;

        ensure!(
            !header_is_data(&table)?,
            Data,
            "{header_place} holds values like the rows below it; expected a header row that names the columns"
        );
        ensure!(table.count() > 0, Data, "the table has a header but no rows");
        if let [only] = &table.header.names[..]
            && only.split_whitespace().count() > MOST_WORDS_IN_A_NAME
        {
            let note =
                format!("{header_place} is taken for the header, though it reads like an example");
            table.notes.push(note);
        }
        survey_rows(&mut table, widths)?;
        Ok(table)
    }
}

/// Excel takes a first line such as `sep=;` to name the delimiter.
fn starts_with_delimiter_hint(grid: &Table) -> Result<bool> {
    grid.with_row(0, |_, cells| Ok(cells[0].starts_with("sep=")))
}

/// A title fills far fewer cells than the rows below it. So the header is the first row that fills
/// more than half as many as most rows do.
fn find_header_row(grid: &Table) -> Result<usize> {
    let count_filled = |cells: &[&str]| cells.iter().filter(|cell| !cell.trim().is_empty()).count();
    let mut filled_counts = Vec::new();
    for row in 0..grid.count().min(SAMPLED_ROWS) {
        filled_counts.push(grid.with_row(row, |_, cells| Ok(count_filled(cells)))?);
    }
    let usual = Mode::of(&filled_counts).value;
    let row = filled_counts.iter().position(|filled| 2 * filled > usual).unwrap_or(0);

    // A header as short as `,text` is none of those, since the row numbers below it have no name.
    if let Some(above) = row.checked_sub(1) {
        let is_numbered =
            grid.with_row(row, |_, cells| Ok(cells[0].trim().parse::<u64>().is_ok()))?;
        let unnamed = grid.with_row(above, |_, cells| {
            Ok(cells.iter().take_while(|cell| cell.trim().is_empty()).count())
        })?;
        if is_numbered && unnamed > 0 && unnamed + filled_counts[above] == usual {
            return Ok(above);
        }
    }
    Ok(row)
}

/// Whether the supposed header is the first example: numbers, gaps, and words that come again in
/// their column, as in `5.1,3.5,setosa`.
fn header_is_data(table: &Table) -> Result<bool> {
    let names = &table.header.names;
    // pandas writes `,0,1,2` for a frame that was made from an array.
    let mut numbered = names.iter().skip(1).enumerate();
    if names[0].is_empty() && numbered.all(|(position, name)| *name == position.to_string()) {
        return Ok(false);
    }
    let is_value = DecimalMark::is_number;
    if !names.iter().any(|name| is_value(name)) {
        return Ok(false);
    }

    let mut words: Vec<_> = (0..names.len())
        .filter(|&column| !is_value(&names[column]) && !is_missing(&names[column]))
        .collect();
    for row in 0..table.count().min(SAMPLED_ROWS) {
        table.with_row(row, |_, cells| {
            words.retain(|&column| cells[column].trim() != names[column]);
            Ok(())
        })?;
    }
    Ok(words.is_empty())
}

/// Checks each row, and notes what its numbers show of the decimal mark.
fn survey_rows(table: &mut Table, widths: Widths) -> Result<()> {
    let names = &table.header.names;
    let named_columns = table.named_columns();
    let mut marks = vec![MarkEvidence::default(); names.len()];
    // Row numbers stand before the first name, and need none.
    let is_unnamed =
        |column: usize| column > named_columns[0] && names.get(column).is_none_or(String::is_empty);
    let mut first_unnamed_value = None;

    for row in 0..table.count() {
        let record = table.record(row)?;
        let parts: Vec<_> = record.split(SEPARATOR).map(str::trim).collect();
        let place = || format!("{} {}", table.place_name, parts[0]);
        let cells = &parts[1..];

        // A row may be longer or shorter than the header, as long as only empty cells stick out.
        let has_extra_values = cells.iter().skip(names.len()).any(|cell| !cell.is_empty());
        let lacks_named_columns = named_columns.last().is_some_and(|&last| last >= cells.len());
        if widths == Widths::Equal && (has_extra_values || lacks_named_columns) {
            bail!(
                Data,
                "{} has {} cells, but the header has {}",
                place(),
                cells.len(),
                names.len()
            );
        }
        let repeats = |&column: &usize| {
            cells
                .get(column)
                .is_some_and(|cell| cell.trim_start_matches('\u{feff}') == names[column])
        };
        if named_columns.len() > 1 && named_columns.iter().all(repeats) {
            bail!(Data, "{} repeats the header, as when files are joined; remove it", place());
        }

        for (column, cell) in cells.iter().enumerate() {
            if let Some(evidence) = marks.get_mut(column) {
                evidence.add(cell);
            }
            if !cell.is_empty() && is_unnamed(column) {
                first_unnamed_value.get_or_insert_with(|| format!("'{cell}' in {}", place()));
            }
        }
    }

    if let Some(value) = first_unnamed_value {
        table.notes.push(format!("a column without a name is left out, though it has {value}"));
    }
    table.has_decimal_commas = marks.iter().any(|evidence| evidence.has_comma);
    table.marks = marks;
    Ok(())
}
