//! Any bytes must give a program or an error: no panic, no hang and no huge allocation.

#![no_main]

use whaam_edit::{Repair, Repaired};
use whaam_onnx::{Document, Assume, ImportSettings};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(document) = Document::from_bytes(bytes) else { return };
    let Ok(Repaired { document, table, .. }) = whaam_edit::repair(&document, Repair::All) else { return };
 drop((whaam_edit::linear_layers(&document), whaam_edit::class_labels(&document)));
 let outputs = document.outputs();
    let outputs: Vec<_> = outputs.iter().map(|output| output.name.as_str()).collect();
    let (differentiate, assume) = (whaam_train::backpropagate, Assume::TypicalLengths);
    let settings = ImportSettings { differentiate, lower_loss: whaam_train::mean_loss, widens: bytes.len() % 2 == 0, ops: &[], seed: 0, assume, trains: true, ranks: 1, dialect: None, watched: &[], outputs_effects: false };
    if let Ok(imported) = whaam_onnx::import(&document, &table, &outputs, &settings) {
        drop(whaam_compile::Passes::default().prepare(imported.program));
    }
});
