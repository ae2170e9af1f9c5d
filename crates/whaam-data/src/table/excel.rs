//! Excel and OpenDocument workbooks.

use std::fs::File;
use std::io::{Cursor, Read};

use calamine::{Data, Reader, SheetVisible};
use whaam_ir::{Result, bail, error};

use super::{Rows, Table};
use crate::unreadable;

fn cell(value: &Data) -> String {
    match value {
        // Its number of days would pass for an ordinary number.
        Data::DateTime(date) => {
            let (year, month, day, hour, minute, second, _) = date.to_ymd_hms_milli();
            format!("{year}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}")
        }
        other => other.to_string(),
    }
}

/// Reads the first visible sheet that is not empty.
pub(super) fn read(mut file: File) -> Result<Table> {
    let damaged = |why: calamine::Error| error!(Data, "not a workbook that can be read: {why}");
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).map_err(unreadable)?;
    let mut book = calamine::open_workbook_auto_from_rs(Cursor::new(&bytes)).map_err(damaged)?;
    let mut sheets = book.sheets_metadata().to_vec();
    sheets.retain(|sheet| sheet.visible == SheetVisible::Visible);
    for sheet in &sheets {
        let range = book.worksheet_range(&sheet.name).map_err(damaged)?;
        let Some((top, _)) = range.start() else { continue };
        let mut rows = Rows::new("row");
        let note = format!("only the sheet '{}' is read, of {}", sheet.name, sheets.len());
        rows.notes.extend((sheets.len() > 1).then_some(note));
        for (number, row) in (top + 1..).zip(range.rows()) {
            rows.push(number, row.iter().map(cell))?;
        }
        return rows.with_header();
    }
    bail!(Data, "the workbook is empty")
}
