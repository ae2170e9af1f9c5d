//! Cells without a value: how other tools spell them, and what a model is fed in their place.

use super::number::Number;

/// What `pandas.read_csv` takes for a missing value. R's `NA` and Excel's `#N/A` are among them.
const MISSING_SPELLINGS: [&str; 19] = [
    "", "#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN",
    "<NA>", "N/A", "NA", "NULL", "NaN", "None", "n/a", "nan", "null",
];

/// Whether `cell` is empty, or spelled as other tools spell a missing value.
pub fn is_missing(cell: &str) -> bool {
    MISSING_SPELLINGS.contains(&cell.trim())
}

/// The value by which a model knows that a feature is missing.
#[derive(Clone, Debug, PartialEq)]
pub enum Marker {
    /// For an input of numbers.
    Number(Number),
    /// For an input of strings.
    Text(String),
}

impl Marker {
    /// The usual one.
    pub const NAN: Self = Self::Number(Number::Float(f64::NAN));

    /// Whether it is [`NAN`](Self::NAN), which `==` cannot tell.
    pub fn is_nan(&self) -> bool {
        matches!(self, Self::Number(number) if number.to_float().is_nan())
    }

    /// The marker of the feature at `position`. `markers` has one for each feature of a row, or a
    /// single one for all, or none.
    pub fn at(markers: &[Option<Self>], position: usize) -> Option<&Self> {
        markers[position.checked_rem(markers.len())?].as_ref()
    }
}
