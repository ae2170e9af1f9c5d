//! Writes the core ops that gather and scatter.
//!
//! For an index that is out of range, a core gather gives zero and a core scatter does nothing. The
//! standard ops fail on it or count it from the end. So the tensor gets one spare layer of zeros,
//! and all such indices are led there.

use whaam_ir::{Dim, Reduction, Result, Tensor, TensorType, element_count};

use super::writer::{Writer, int, string};

/// A tensor with a spare layer at the end of one axis, and indices that are all in range for it.
struct Padded {
    tensor: String,
    indices: String,
}

impl Writer {
    /// `ty` is the type of `x`.
    pub(super) fn gather(
        &mut self,
        x: &str,
        ty: &TensorType,
        indices: &str,
        axis: usize,
    ) -> Result<String> {
        let padded = self.with_spare_layer(x, ty, indices, axis)?;
        Ok(self.op_with("Gather", &[&padded.tensor, &padded.indices], vec![int("axis", axis)]))
    }

    /// The `operands` are the tensor, the indices and the updates, and `types` are theirs.
    pub(super) fn scatter(
        &mut self,
        operands: &[&str],
        types: &[&TensorType],
        axis: usize,
        reduction: Reduction,
    ) -> Result<String> {
        let padded = self.with_spare_layer(operands[0], types[0], operands[1], axis)?;

        // The core op has one index for each layer of updates, and ScatterElements one for each
        // element. So the indices are laid along `axis`, and repeated over the other axes.
        let index_count = element_count(&types[1].shape);
        let mut updates_shape = types[0].shape.clone();
        updates_shape[axis] = index_count;
        let mut indices_shape = vec![Dim::ONE; updates_shape.len()];
        indices_shape[axis] = index_count;
        let updates = self.reshape(operands[2], &updates_shape)?;
        let indices = self.reshape(&padded.indices, &indices_shape)?;
        let full_shape = self.vector(&updates_shape)?;
        let indices = self.op("Expand", &[&indices, &full_shape]);

        let reduction = match reduction {
            Reduction::Sum => "add",
            Reduction::Max => "max",
            Reduction::Min => "min",
            Reduction::Product => "mul",
        };
        let attributes = vec![int("axis", axis), string("reduction", reduction)];
        let scattered =
            self.op_with("ScatterElements", &[&padded.tensor, &indices, &updates], attributes);

        // Cut the spare layer off again.
        let start = self.integers(vec![0]);
        let end = self.integers(vec![-1]);
        let axis = self.integers(vec![axis as i64]);
        Ok(self.op("Slice", &[&scattered, &start, &end, &axis]))
    }

    fn with_spare_layer(
        &mut self,
        x: &str,
        ty: &TensorType,
        indices: &str,
        axis: usize,
    ) -> Result<Padded> {
        let spare_index = self.size(ty.shape[axis])?;
        let first_index = self.size(Dim::ZERO)?;

        let mut layer_shape = ty.shape.clone();
        layer_shape[axis] = Dim::ONE;
        let zero = self.constant(Tensor::zeros(ty.dtype, &[])?);
        let layer_shape = self.vector(&layer_shape)?;
        let layer = self.op("Expand", &[&zero, &layer_shape]);

        let is_negative = self.op("Less", &[indices, &first_index]);
        let capped = self.op("Min", &[indices, &spare_index]);
        Ok(Padded {
            tensor: self.op_with("Concat", &[x, &layer], vec![int("axis", axis)]),
            indices: self.op("Where", &[&is_negative, &spare_index, &capped]),
        })
    }
}
