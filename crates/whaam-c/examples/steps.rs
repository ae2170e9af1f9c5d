//! Takes steps from Rust, as `bench/embedded/steps.c` does through the C interface.

use std::error::Error;

use whaam::{AdamW, CrossEntropy, Model, Options, TensorView, Trainer};

const ROWS: usize = 32;
const PIXELS: usize = 64;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Vec::from_iter(std::env::args());
    let [_, path, count] = &arguments[..] else {
        return Err("usage: steps DIGITS.onnx COUNT".into());
    };
    let pixels = Vec::from_iter((0..ROWS * PIXELS).map(|at| (at * at % 17) as f32));
    let labels = Vec::from_iter((0..ROWS as i64).map(|row| row % 10));
    let batch = [
        ("pixels", TensorView::new(&pixels, &[ROWS, PIXELS])?),
        ("labels", TensorView::new(&labels, &[ROWS])?),
    ];

    let loss = CrossEntropy::new("logits");
    let options = Options::new().threads(1);
    let mut trainer = Trainer::with_options(&Model::load(path)?, loss, AdamW::new(), &options)?;
    for _ in 0..count.parse()? {
        trainer.step(&batch)?;
    }
    Ok(())
}
