//! Tells the numbers that training has turned NaN or infinite from those that are so on purpose.
//!
//! A step checks only its loss, since a check of each gradient would keep all of them in memory at
//! once. So an update may ruin the weights unseen, and they are checked before they are kept anywhere.

use std::collections::BTreeMap;

use whaam_ir::{Error, Tensor, error};

/// Which elements of a weight need not be finite.
#[derive(Clone)]
pub(crate) enum Exempt {
    /// Those at these positions, while they keep these values. A mask has such elements.
    Elements(BTreeMap<usize, f64>),
    /// All of a variable, in which the model itself stores what it likes.
    All,
}

impl Exempt {
    pub const NONE: Self = Self::Elements(BTreeMap::new());

    /// The elements that are not finite in `stored`, the weight as the model's file has it.
    pub fn of(stored: &Tensor) -> Self {
        Self::Elements(
            non_finite(stored).map(|element| (element.position, element.value)).collect(),
        )
    }

    /// Adds the elements that the user has masked with minus infinity in a value that was `given`.
    pub fn add_masked(&mut self, given: &Tensor) {
        let Self::Elements(elements) = self else { return };
        for Element { position, value } in non_finite(given) {
            if value == f64::NEG_INFINITY {
                elements.insert(position, value);
            }
        }
    }

    /// Whether all other elements of `weight` are finite.
    pub fn admits(&self, weight: &Tensor) -> bool {
        let Self::Elements(elements) = self else { return true };
        non_finite(weight).all(|Element { position, value }| {
            let kept = elements.get(&position);
            kept.is_some_and(|&kept| kept == value || (kept.is_nan() && value.is_nan()))
        })
    }

    /// Whether the optimiser's `state` for the weight is finite for all other elements.
    pub fn admits_state(&self, state: &Tensor) -> bool {
        let Self::Elements(elements) = self else { return true };
        non_finite(state).all(|element| elements.contains_key(&element.position))
    }
}

/// The error for a tensor that is no longer finite. `what` says which kind it is.
pub(crate) fn diverged(what: &str, name: &str) -> Error {
    error!(
        Diverged,
        "{what} '{name}' has turned NaN or infinite. Try a lower learning rate, or clip the gradients' \
         norm, which stops such a step before it changes anything"
    )
}

struct Element {
    position: usize,
    value: f64,
}

fn non_finite(tensor: &Tensor) -> impl Iterator<Item = Element> {
    // Nearly every tensor is f32 and finite, and is spared the copy.
    let is_finite = match tensor.as_slice::<f32>() {
        Ok(values) => values.iter().all(|value| value.is_finite()),
        Err(_) => !tensor.dtype().is_float(),
    };
    let values = if is_finite { Vec::new() } else { tensor.floats() };
    let elements =
        values.into_iter().enumerate().map(|(position, value)| Element { position, value });
    elements.filter(|element| !element.value.is_finite())
}
