//! Checks all of a data set's numbers before a run starts, so that a bad one is named by its row
//! and does not turn up hours later as a loss of NaN.

use std::fmt::Display;

use whaam_data::{Array, BatchOptions, Marker};
use whaam_ir::{DType, Tensor, ensure, error};

use crate::data::examples::Examples;
use crate::data::missing::MissingValues;
use crate::tensor::NamedTensor;
use crate::{Error, Result};

/// About how many elements are in memory at a time.
const CHUNK_ELEMENTS: usize = 1 << 16;

/// Consecutive rows of an array.
pub(super) struct Chunk {
    pub first_row: usize,
    pub values: Tensor,
}

/// Calls `visit` on all of `array`, a chunk at a time.
pub(super) fn for_each_chunk(
    array: &Array,
    visit: &mut dyn FnMut(&Chunk) -> Result<()>,
) -> Result<()> {
    let shape = array.shape();
    let Some((&row_count, row_shape)) = shape.split_first() else {
        return visit(&Chunk { first_row: 0, values: array.whole()? });
    };
    let row_elements = row_shape.iter().product::<usize>().max(1);
    let rows_per_chunk = (CHUNK_ELEMENTS / row_elements).max(1);
    for first_row in (0..row_count).step_by(rows_per_chunk) {
        let rows: Vec<_> = (first_row..row_count).take(rows_per_chunk).collect();
        let mut values = array.take(&rows, BatchOptions::default())?;
        // A pair of answers takes two rows of a batch, but messages must name its one row of the data.
        if values.shape()[0] != rows.len() {
            values = values.reshaped(&[rows.len(), values.count() / rows.len()])?;
        }
        visit(&Chunk { first_row, values })?;
    }
    Ok(())
}

/// The position of the first of `values` that `dtype` would change by more than a float's rounding.
pub(crate) fn first_changed(values: &Tensor, dtype: DType) -> Result<Option<usize>> {
    let converted = values.view().cast(dtype)?;
    let floats = values.floats();
    if dtype.is_float() {
        let converted = converted.floats();
        return Ok(
            (0..floats.len()).find(|&at| floats[at].is_finite() != converted[at].is_finite())
        );
    }
    // Integers are compared as such, since two long ones can round to the same float.
    let integers = values.integers();
    let converted = converted.integers();
    Ok((0..floats.len()).find(|&at| floats[at].fract() != 0.0 || integers[at] != converted[at]))
}

/// Fails unless every row of `array` holds the value of the `constant`, an input that is compiled in.
pub(super) fn check_constant(constant: &NamedTensor, array: &Array) -> Result<()> {
    let NamedTensor { name, tensor } = constant;
    let expected = tensor.floats();
    let mut expected = expected.iter().cycle();
    for_each_chunk(array, &mut |chunk| {
        ensure!(
            chunk.values.floats().iter().all(|found| Some(found) == expected.next()),
            Data,
            "input '{name}' is fixed in this run, and the data has another value for it; \
             remove it from the data, or change --set"
        );
        Ok(())
    })
}

impl Examples {
    /// Fails at the first number that its input cannot take.
    pub(super) fn check_inputs(&self, missing: &MissingValues) -> Result<()> {
        for input in self.inputs.iter().filter(|input| input.array.dtype() != DType::String) {
            let what = format!("in '{}', the value", input.port.name);
            let dtype = input.port.ty.dtype;
            let markers = missing.markers(&input.port.name);
            for_each_chunk(&input.array, &mut |chunk| {
                self.check_marked(&what, chunk, dtype, markers)
            })?;
        }
        Ok(())
    }

    /// Fails unless `dtype` keeps every value of `chunk` but for the rounding of floats.
    pub(super) fn check_values(&self, what: &str, chunk: &Chunk, dtype: DType) -> Result<()> {
        self.check_marked(what, chunk, dtype, &[])
    }

    /// The same, but NaN passes where it is the marker of a missing value.
    fn check_marked(
        &self,
        what: &str,
        chunk: &Chunk,
        dtype: DType,
        markers: &[Option<Marker>],
    ) -> Result<()> {
        for (position, value) in chunk.values.floats().into_iter().enumerate() {
            if value.is_nan() && !Marker::at(markers, position).is_some_and(Marker::is_nan) {
                let why = format!("{what} NaN is not a number, and would make the loss NaN");
                return Err(self.bad_element(chunk, position, why));
            }
        }
        if let Some(position) = first_changed(&chunk.values, dtype)? {
            let value = if chunk.values.dtype().is_float() {
                chunk.values.floats()[position].to_string()
            } else {
                chunk.values.integers()[position].to_string()
            };
            let why = format!("{what} {value} is not a value of {dtype}");
            return Err(self.bad_element(chunk, position, why));
        }
        Ok(())
    }

    /// An error about the element at `position` in `chunk`, which names its line in the user's file.
    pub(super) fn bad_element(&self, chunk: &Chunk, position: usize, why: impl Display) -> Error {
        let row_elements = chunk.values.shape().iter().skip(1).product::<usize>().max(1);
        let row = chunk.first_row + position / row_elements;
        let line = self.table.as_ref().and_then(|table| table.locate(row).ok());
        let place = line.unwrap_or_else(|| format!("example {row}"));
        error!(Data, "{}: {place}: {why}", self.name)
    }
}
