//! Excel and OpenDocument workbooks. The table is the first visible sheet that is not empty.
//!
//! Only the filled cells are kept. A sheet's rectangle can be vast, since one stray space or border
//! far from the table stretches it.

use std::fs::File;
use std::io::{Cursor, Read};

use calamine::{Data, Reader, SheetType, SheetVisible, Sheets, XlsxFormulaMetadata};
use whaam_ir::{Error, Result, bail, error};

use super::number::float_text;
use super::{Table, TableBuilder, ods};
use crate::unreadable;

type Workbook<'a> = Sheets<Cursor<&'a [u8]>>;

/// A cell that is not blank.
struct Cell {
    row: u32,
    column: u32,
    text: String,
    source: Source,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Value,
    Formula,
    /// A formula without a result, as openpyxl writes it.
    UncalculatedFormula,
    Error,
}

pub(super) fn read(mut file: File) -> Result<Table> {
    // The library finds the format by trying each on a copy of the reader, so it reads from memory.
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).map_err(unreadable)?;
    ods::check_extent(&bytes)?;
    let mut workbook =
        calamine::open_workbook_auto_from_rs(Cursor::new(&bytes[..])).map_err(damaged)?;

    let mut sheets = workbook.sheets_metadata().to_vec();
    sheets.retain(|sheet| sheet.typ == SheetType::WorkSheet);
    for sheet in sheets.iter().filter(|sheet| sheet.visible == SheetVisible::Visible) {
        let cells = filled_cells(&mut workbook, &sheet.name)?;
        if cells.is_empty() {
            continue;
        }
        if sheets.len() == 1 {
            return to_table(&cells);
        }
        let choice = format!(
            "only the sheet '{}' is read, of {}, as the first that is visible and not empty",
            sheet.name,
            sheets.len()
        );
        let mut table = to_table(&cells).map_err(|error| error.within(&choice))?;
        table.notes.push(choice);
        return Ok(table);
    }
    bail!(Data, "the workbook is empty, or all its data is on hidden sheets")
}

fn damaged(why: impl Into<calamine::Error>) -> Error {
    error!(Data, "not a workbook that can be read: {}", why.into())
}

/// The cells of `sheet`, row by row.
fn filled_cells(workbook: &mut Workbook<'_>, sheet: &str) -> Result<Vec<Cell>> {
    let mut cells = Vec::new();
    let mut add =
        |(row, column), value: &Data, formula| cells.extend(Cell::new(row, column, value, formula));
    match workbook {
        Sheets::Xlsx(workbook) => {
            let mut reader = workbook.worksheet_cells_reader(sheet).map_err(damaged)?;
            while let Some(cell) = reader.next_cell_with_formula_metadata().map_err(damaged)? {
                add(cell.pos, &cell.value.into(), cell.formula);
            }
        }
        Sheets::Xlsb(workbook) => {
            let mut reader = workbook.worksheet_cells_reader(sheet).map_err(damaged)?;
            while let Some(cell) = reader.next_cell().map_err(damaged)? {
                add(cell.get_position(), &cell.get_value().clone().into(), None);
            }
        }
        // The library has no way to read these a cell at a time.
        Sheets::Xls(_) | Sheets::Ods(_) => {
            let range = workbook.worksheet_range(sheet).map_err(damaged)?;
            let (top, left) = range.start().unwrap_or_default();
            for (row, column, value) in range.used_cells() {
                add((top + row as u32, left + column as u32), value, None);
            }
        }
    }
    cells.sort_by_key(|cell| (cell.row, cell.column));
    Ok(cells)
}

impl Cell {
    fn new(
        row: u32,
        column: u32,
        value: &Data,
        formula: Option<XlsxFormulaMetadata>,
    ) -> Option<Self> {
        let source = match (value, &formula) {
            (Data::Error(_), _) => Source::Error,
            (_, None) => Source::Value,
            (Data::Empty, Some(_)) => Source::UncalculatedFormula,
            (_, Some(_)) => Source::Formula,
        };
        let text = match (value, formula) {
            // Left empty, it would pass for a missing value.
            (Data::Empty, Some(XlsxFormulaMetadata::Normal { formula })) => format!("={formula}"),
            (Data::Empty, Some(_)) => "=".into(),
            // A date is stored as a count of days, which would pass for an ordinary number.
            (Data::DateTime(date), _) => {
                let (year, month, day, hour, minute, second, _) = date.to_ymd_hms_milli();
                format!("{year}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}")
            }
            (Data::Float(number), _) => float_text(*number),
            (other, _) => other.to_string(),
        };
        if text.trim().is_empty() { None } else { Some(Self { row, column, text, source }) }
    }

    /// Its row as a spreadsheet program counts, from 1.
    fn place(&self) -> u64 {
        u64::from(self.row) + 1
    }
}

fn to_table(cells: &[Cell]) -> Result<Table> {
    // Empty columns are left out, so that a cell far to the right does not lengthen its row.
    let mut columns: Vec<_> = cells.iter().map(|cell| cell.column).collect();
    columns.sort_unstable();
    columns.dedup();
    let position = |cell: &Cell| columns.partition_point(|&column| column < cell.column);

    let mut builder = TableBuilder::new("row");
    let mut next_place = cells[0].place();
    for row in cells.chunk_by(|first, second| first.row == second.row) {
        for place in next_place..row[0].place() {
            builder.push(&place, &[""])?;
        }
        next_place = row[0].place() + 1;
        let mut texts = vec![""; position(&row[row.len() - 1]) + 1];
        for cell in row {
            texts[position(cell)] = &cell.text;
        }
        builder.push(&row[0].place(), &texts)?;
    }
    let mut table = builder.finish_sheet()?;
    table.rounds_long_integers = true;

    // XlsxWriter, which pandas and Polars use, stores 0 as the result of every formula.
    let mut formulas = cells.iter().filter(|cell| cell.source == Source::Formula);
    let has_only_zeros = formulas.all(|cell| cell.text == "0");
    for cell in cells {
        let problem = match cell.source {
            Source::Error if !super::is_missing(&cell.text) => "a formula's error",
            Source::UncalculatedFormula => "a formula that was never calculated",
            Source::Formula if has_only_zeros => {
                "a formula that may never have been calculated, since all give 0"
            }
            _ => continue,
        };
        let caution = || format!("row {} holds {problem}", cell.place());
        table.cautions.entry(position(cell)).or_insert_with(caution);
    }
    Ok(table)
}
