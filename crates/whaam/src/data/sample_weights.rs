//! Reads the column or array that says how much each example counts in training.

use whaam_data::Array;
use whaam_ir::{DType, ensure};

use crate::Result;
use crate::data::checks::for_each_chunk;
use crate::data::examples::Examples;
use crate::data::source::Source;

/// The name of the target that holds them.
pub(crate) const SAMPLE_WEIGHTS: &str = "sample weights";

/// The weights in the column or array `name`, once all are known to be valid.
pub(crate) fn read(source: &mut Source<'_>, name: &str) -> Result<Array> {
    let data = source.data().name();
    let weights = source.numbers(name).map_err(|error| error.within(&data))?;
    let shape = weights.shape();
    ensure!(
        weights.dtype() != DType::String
            && !shape.is_empty()
            && shape[1..].iter().all(|&len| len == 1),
        Data,
        "{data}: '{name}' must hold one number for each example, as its weight"
    );

    // This lets an error name its line.
    let place =
        Examples { name: data.clone(), table: source.table().cloned(), ..Examples::default() };
    let mut has_weight = false;
    for_each_chunk(&weights, &mut |chunk| {
        for (position, weight) in chunk.values.floats().into_iter().enumerate() {
            if !(0.0..=f64::from(f32::MAX)).contains(&weight) {
                let why =
                    format!("the weight {weight} in '{name}' must be finite and not negative");
                return Err(place.bad_element(chunk, position, why));
            }
            has_weight |= weight > 0.0;
        }
        Ok(())
    })?;
    ensure!(has_weight, Data, "{data}: all weights in '{name}' are 0, so nothing would be learnt");
    Ok(weights)
}
