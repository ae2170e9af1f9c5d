//! Personalises a model inside an application.
//!
//! The application ships a digit recogniser. This user's tablet records mirror images, so the
//! application learns from the corrections that they make, and stores a model that is theirs.
//!
//! Run it with `cargo run --release --package whaam --example personalise`.

use std::error::Error;

use whaam::{AdamW, CrossEntropy, Data, Fit, Model, Session, TensorView, Trainer};

const DIGITS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/digits");
const SIDE: usize = 8;

/// Drawings of 8 x 8 pixels, each with the digit that the user meant.
#[derive(Default)]
struct Drawings {
    pixels: Vec<f32>,
    digits: Vec<i64>,
}

impl Drawings {
    /// Borrows the application's own memory.
    fn batch(&self) -> whaam::Result<[(&str, TensorView<'_>); 2]> {
        let count = self.digits.len();
        Ok([
            ("pixels", TensorView::new(&self.pixels, &[count, SIDE * SIDE])?),
            ("labels", TensorView::new(&self.digits, &[count])?),
        ])
    }
}

/// Stands in for the model that the application ships.
fn shipped_model() -> whaam::Result<Model> {
    let untrained = Model::load(format!("{DIGITS}/model.onnx"))?;
    let mut trainer = Trainer::new(&untrained, CrossEntropy::new("logits"), AdamW::new())?;
    trainer.fit(&Data::from_path(format!("{DIGITS}/train.csv")), &Fit::new().epochs(4))?;
    trainer.to_model()
}

/// Stands in for the user: some drawings that they corrected, and those that they make later.
fn user_drawings() -> Result<[Drawings; 2], Box<dyn Error>> {
    let mut drawings = <[Drawings; 2]>::default();
    let table = std::fs::read_to_string(format!("{DIGITS}/test.csv"))?;
    for (row, line) in table.lines().skip(1).enumerate() {
        let cells = line.split(',').map(str::parse).collect::<Result<Vec<f32>, _>>()?;
        let (pixels, digit) = cells.split_at(SIDE * SIDE);
        let own = &mut drawings[usize::from(row >= 100)];
        own.pixels.extend(pixels.chunks(SIDE).flat_map(|line| line.iter().rev()));
        own.digits.push(digit[0] as i64);
    }
    Ok(drawings)
}

fn accuracy(model: &Model, drawings: &Drawings) -> whaam::Result<f64> {
    let outputs = Session::new(model)?.run(&drawings.batch()?[..1])?;
    let rows = outputs["logits"].as_slice::<f32>()?.chunks(10).zip(&drawings.digits);
    let is_right = |(row, digit): &(&[f32], &i64)| row.iter().all(|&x| x <= row[**digit as usize]);
    Ok(rows.filter(is_right).count() as f64 / drawings.digits.len() as f64)
}

fn main() -> Result<(), Box<dyn Error>> {
    let (shipped, [corrections, later]) = (shipped_model()?, user_drawings()?);

    let mut trainer = Trainer::new(&shipped, CrossEntropy::new("logits"), AdamW::new().lr(3e-3))?;
    for _ in 0..40 {
        trainer.step(&corrections.batch()?)?;
    }
    // These bytes are an ordinary ONNX file, to keep with the user's settings.
    let stored = trainer.to_model()?.to_bytes()?;

    let before = accuracy(&shipped, &later)?;
    let after = accuracy(&Model::from_bytes(&stored)?, &later)?;
    println!("Accuracy on this user's drawings: {before:.2} as shipped, {after:.2} personalised");
    if after > before { Ok(()) } else { Err("personalising did not help".into()) }
}
