//! Excel and OpenDocument workbooks. The table is the first visible sheet that is not empty.

use std::fs::File;
use std::io::{Cursor, Read};

use calamine::{Data, Reader, SheetVisible};
use whaam_ir::{Error, Result, bail, error};

use super::{Table, TableBuilder};
use crate::unreadable;

pub(super) fn read(mut file: File) -> Result<Table> {
    // The library finds the format by trying each on a copy of the reader, so it reads from memory.
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).map_err(unreadable)?;
    let mut workbook =
        calamine::open_workbook_auto_from_rs(Cursor::new(&bytes)).map_err(damaged)?;

    let mut sheets = workbook.sheets_metadata().to_vec();
    sheets.retain(|sheet| sheet.visible == SheetVisible::Visible);
    for sheet in &sheets {
        let used_range = workbook.worksheet_range(&sheet.name).map_err(damaged)?;
        let Some((top_row, _)) = used_range.start() else { continue };

        let mut table = TableBuilder::new("row");
        if sheets.len() > 1 {
            let note = format!("only the sheet '{}' is read, of {}", sheet.name, sheets.len());
            table.notes.push(note);
        }
        // A spreadsheet program counts rows from 1.
        for (number, row) in (top_row + 1..).zip(used_range.rows()) {
            let cells: Vec<_> = row.iter().map(cell_text).collect();
            table.push(&number, &cells)?;
        }
        return table.finish_grid();
    }
    bail!(Data, "the workbook is empty")
}

fn damaged(why: calamine::Error) -> Error {
    error!(Data, "not a workbook that can be read: {why}")
}

fn cell_text(value: &Data) -> String {
    match value {
        // A date is stored as a count of days, which would pass for an ordinary number.
        Data::DateTime(date) => {
            let (year, month, day, hour, minute, second, _) = date.to_ymd_hms_milli();
            format!("{year}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}")
        }
        other => other.to_string(),
    }
}
