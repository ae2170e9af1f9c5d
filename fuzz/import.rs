//! Fuzzes the loader, the repairs, the importer and the compiler's passes.
//!
//! Any bytes must give a program or an error: no panic, no hang and no huge allocation.

#![no_main]

use whaam_compile::Passes;
use whaam_edit::{Repair, Repaired};
use whaam_onnx::{Assume, Document, ImportSettings};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| load_and_import(bytes));

fn load_and_import(bytes: &[u8]) {
    let Ok(document) = Document::from_bytes(bytes) else { return };
    let Ok(Repaired { document, table, .. }) = whaam_edit::repair(&document, Repair::All) else {
        return;
    };
    drop(whaam_edit::linear_layers(&document));
    drop(whaam_edit::class_labels(&document));

    let outputs = document.outputs();
    let output_names: Vec<_> = outputs.iter().map(|output| output.name.as_str()).collect();
    let settings = ImportSettings {
        differentiate: whaam_train::backpropagate,
        lower_loss: whaam_train::mean_loss,
        // The length picks this, so that both settings are tried and each input stays an ONNX file.
        widens: bytes.len().is_multiple_of(2),
        ops: &[],
        seed: 0,
        assume: Assume::TypicalLengths,
        trains: true,
        ranks: 1,
        dialect: None,
        watched: &[],
        outputs_effects: false,
    };
    if let Ok(imported) = whaam_onnx::import(&document, &table, &output_names, &settings) {
        drop(Passes::default().prepare(imported.program));
    }
}
