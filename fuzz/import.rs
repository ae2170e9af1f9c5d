//! Any bytes must give a program or an error: no panic, no hang and no huge allocation.

#![no_main]

use whaam_onnx::{Document, Foresight, Repair, Repaired, Settings};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(document) = Document::from_bytes(bytes) else { return };
    let Ok(Repaired { document, table, .. }) = document.repaired(Repair::All) else { return };
 drop((document.layers(), document.class_labels()));
 let outputs = document.outputs();
    let outputs: Vec<_> = outputs.iter().map(|output| output.name.as_str()).collect();
    let (differentiate, foresight) = (whaam_train::backpropagate, Foresight::Typical);
    let settings = Settings { differentiate, judge: whaam_train::mean_loss, widens: bytes.len() % 2 == 0, ops: &[], seed: 0, foresight, trains: true, ranks: 1, popart: None };
    if let Ok(imported) = whaam_onnx::import(&document, &table, &outputs, &settings) {
        drop(whaam_compile::Passes::default().prepare(imported.program));
    }
});
