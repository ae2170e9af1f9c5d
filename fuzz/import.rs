//! Feeds arbitrary bytes to all that reads a model, from the parser to the compiler's first passes.
//!
//! Any bytes must give a program or an error: no panic, no hang and no huge allocation.

#![no_main]

use whaam_compile::Passes;
use whaam_edit::{Repair, Repaired};
use whaam_onnx::{Document, ImportSettings};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| read_model(bytes));

fn read_model(bytes: &[u8]) {
    let Ok(document) = Document::from_bytes(bytes) else { return };
    let Ok(Repaired { document, table, .. }) = whaam_edit::repair(&document, Repair::All) else {
        return;
    };
    drop(whaam_edit::linear_layers(&document, whaam_edit::Reach::All));
    drop(whaam_edit::class_labels(&document));

    let settings = ImportSettings {
        // Half of all inputs try each way, and the same input always the same one.
        widens: bytes.len().is_multiple_of(2),
        trains: true,
        ..ImportSettings::new(whaam_train::backpropagate)
    };
    let outputs = document.graph().output_names();
    if let Ok(imported) = whaam_onnx::import(&document, &table, &outputs, &settings) {
        drop(Passes::default().prepare(imported.program));
    }
}
