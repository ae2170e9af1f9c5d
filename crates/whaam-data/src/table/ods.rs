//! Refuses an OpenDocument workbook whose few cells are spread over a vast rectangle.
//!
//! The library fills in each sheet's whole rectangle as it opens such a file, so one stray space in a
//! far corner would take gigabytes.

use std::io::{BufReader, Cursor};

use quick_xml::Reader;
use quick_xml::events::{BytesStart, Event};
use whaam_ir::{Result, ensure};
use zip::ZipArchive;

/// A rectangle with more cells than this must not be almost empty.
const MOST_SPARSE_CELLS: u64 = 1 << 22;
/// It is almost empty if it has more than this many cells for each filled one.
const MOST_CELLS_PER_VALUE: u64 = 20;

/// The part of a sheet that has been seen. Rows and columns are counted, so they start at 1.
#[derive(Default)]
struct Extent {
    row: u64,
    /// How many equal rows the current one stands for.
    row_repeats: u64,
    column: u64,
    last_filled_column: u64,
    filled_cells: u64,
}

/// Any other kind of file passes, and so does a damaged one, which the library then reports.
pub(super) fn check_extent(workbook: &[u8]) -> Result<()> {
    let Ok(mut archive) = ZipArchive::new(Cursor::new(workbook)) else { return Ok(()) };
    let Ok(content) = archive.by_name("content.xml") else { return Ok(()) };
    let mut reader = Reader::from_reader(BufReader::new(content));
    let mut extent = Extent::default();
    let mut buffer = Vec::new();
    loop {
        match reader.read_event_into(&mut buffer) {
            Ok(Event::Start(element) | Event::Empty(element)) => extent.add(&element)?,
            Ok(Event::Eof) | Err(_) => return Ok(()),
            Ok(_) => buffer.clear(),
        }
    }
}

impl Extent {
    fn add(&mut self, element: &BytesStart<'_>) -> Result<()> {
        let attribute = |name| element.try_get_attribute(name).ok().flatten();
        let repeats =
            |name| attribute(name).and_then(|found| found.value.parse().ok()).unwrap_or(1);
        match element.name().as_ref() {
            "table:table" => *self = Self::default(),
            "table:table-row" => {
                self.row_repeats = repeats("table:number-rows-repeated");
                self.row = self.row.saturating_add(self.row_repeats);
                self.column = 0;
            }
            "table:table-cell" | "table:covered-table-cell" => {
                let count = repeats("table:number-columns-repeated");
                self.column = self.column.saturating_add(count);
                if attribute("office:value-type").or(attribute("table:formula")).is_some() {
                    self.fill(count)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn fill(&mut self, columns: u64) -> Result<()> {
        self.filled_cells =
            self.filled_cells.saturating_add(columns.saturating_mul(self.row_repeats));
        self.last_filled_column = self.last_filled_column.max(self.column);
        let allowed = MOST_SPARSE_CELLS.max(self.filled_cells.saturating_mul(MOST_CELLS_PER_VALUE));
        ensure!(
            self.row.saturating_mul(self.last_filled_column) <= allowed,
            Data,
            "a sheet reaches row {} and column {}, past the limit of {MOST_SPARSE_CELLS} cells for one \
             that is almost empty; clear the far cells, or save it as .xlsx",
            self.row,
            self.last_filled_column
        );
        Ok(())
    }
}
