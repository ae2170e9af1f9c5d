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

/// Stands in for the user.
#[derive(Default)]
struct User {
    corrected: Drawings,
    drawn_later: Drawings,
}

/// A user whose drawings are the mirrored test set.
fn user() -> Result<User, Box<dyn Error>> {
    const CORRECTIONS: usize = 100;
    let mut user = User::default();
    let table = std::fs::read_to_string(format!("{DIGITS}/test.csv"))?;
    for (row, line) in table.lines().skip(1).enumerate() {
        let cells = line.split(',').map(str::parse).collect::<Result<Vec<f32>, _>>()?;
        let (pixels, digit) = cells.split_at(SIDE * SIDE);
        let drawings = if row < CORRECTIONS { &mut user.corrected } else { &mut user.drawn_later };
        drawings.pixels.extend(pixels.chunks(SIDE).flat_map(|line| line.iter().rev()));
        drawings.digits.push(digit[0] as i64);
    }
    Ok(user)
}

fn accuracy(model: &Model, drawings: &Drawings) -> whaam::Result<f64> {
    let outputs = Session::new(model)?.run(&drawings.batch()?[..1])?;
    let logits = outputs["logits"].as_slice::<f32>()?;
    let mut right = 0;
    for (scores, &digit) in logits.chunks(10).zip(&drawings.digits) {
        if scores.iter().all(|&score| score <= scores[digit as usize]) {
            right += 1;
        }
    }
    Ok(f64::from(right) / drawings.digits.len() as f64)
}

fn main() -> Result<(), Box<dyn Error>> {
    let shipped = shipped_model()?;
    let user = user()?;

    let mut trainer = Trainer::new(&shipped, CrossEntropy::new("logits"), AdamW::new().lr(3e-3))?;
    for _ in 0..40 {
        trainer.step(&user.corrected.batch()?)?;
    }
    // These bytes are an ordinary ONNX file, to keep with the user's settings.
    let stored = trainer.to_model()?.to_bytes()?;

    let before = accuracy(&shipped, &user.drawn_later)?;
    let after = accuracy(&Model::from_bytes(&stored)?, &user.drawn_later)?;
    println!("Accuracy on this user's drawings: {before:.2} as shipped, {after:.2} personalised");
    if after > before { Ok(()) } else { Err("personalising did not help".into()) }
}
