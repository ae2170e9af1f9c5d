//! What a back end may ask of the [`Binder`] while it lowers one node.
//!
//! Inputs and outputs are named by their position in the current node. An `order` is a layout: the
//! axes from the outermost in memory to the innermost. A typical lowering gets its inputs in the
//! layout that its kernel needs ([`Binder::dense`]), gets memory for its outputs
//! ([`Binder::output_in`]), and adds the kernel ([`Binder::push`]).

use whaam_ir::{DType, Op, Result, Tensor};

use super::{Binder, BoundKernel, Lowering, Storage, View, leading_order, row_major};
use crate::KernelInfo;

/// All operands of a node, in row-major layout.
pub struct DenseOperands {
    /// The inputs, copied where they had another layout.
    pub inputs: Vec<View>,
    /// Memory for the outputs.
    pub outputs: Vec<View>,
}

/// Inputs.
impl<L: Lowering> Binder<'_, L> {
    /// Where an input is, in whatever layout it has.
    pub fn input(&self, position: usize) -> View {
        self.view(self.node.inputs[position])
    }

    /// Where all inputs are.
    pub fn inputs(&self) -> Vec<View> {
        self.node.inputs.iter().map(|&input| self.view(input)).collect()
    }

    /// An input in row-major layout, copied if it must be.
    pub fn dense_input(&mut self, position: usize) -> View {
        let view = self.input(position);
        self.dense(&view, &row_major(view.rank()))
    }

    /// The node's inputs and outputs in row-major layout.
    pub fn dense_operands(&mut self) -> DenseOperands {
        let input_count = self.node.inputs.len();
        let inputs = (0..input_count).map(|position| self.dense_input(position)).collect();
        DenseOperands { inputs, outputs: self.row_major_outputs() }
    }

    /// Whether an input's memory holds 16-bit floats, and the node computes with them as f32.
    pub fn computes_with_narrow(&self, position: usize) -> bool {
        let node = self.node;
        let stored = self.input(position).dtype;
        // A Cast finds its work done if the kernel before it has written bf16.
        let passes_through = (node.op.is_view() && position == 0) || node.op == Op::Cast(stored);
        stored != self.graph.ty(node.inputs[position]).dtype && !passes_through
    }

    /// Whether an input is a temporary whose buffer nothing reads after this node.
    pub fn is_last_reader(&self, input: usize) -> bool {
        let view = self.input(input);
        self.buffers[view.buffer].reads_left == 1 && self.covers_a_temporary(&view)
    }
}

/// Outputs.
impl<L: Lowering> Binder<'_, L> {
    /// The shape of an output.
    pub fn output_shape(&self, position: usize) -> Vec<usize> {
        let ty = self.graph.ty(self.node.outputs[position]);
        ty.sizes().expect("sizes are checked before a node is lowered")
    }

    /// Whether anything reads an output.
    pub fn is_read(&self, output: usize) -> bool {
        self.use_counts[self.node.outputs[output].index()] > 0
    }

    /// Row-major memory for an output.
    pub fn output(&mut self, position: usize) -> View {
        self.output_in(position, &row_major(self.output_shape(position).len()))
    }

    /// Memory for an output in the layout `order`: the state that it updates if that is free, or
    /// else a new temporary. It never overlaps an input.
    pub fn output_in(&mut self, position: usize, order: &[usize]) -> View {
        if let Some(state) = self.free_destination(position, order) {
            return state;
        }
        let dtype = self.graph.ty(self.node.outputs[position]).dtype;
        self.allocate(dtype, &self.output_shape(position), order)
    }

    /// Whether nothing but a Cast to bf16 reads an output. If its kernel writes bf16, that Cast
    /// becomes a view.
    pub fn is_only_cast_to_bf16(&self, output: usize) -> bool {
        let value = self.node.outputs[output];
        self.is_cast_to_bf16[value] && self.use_counts[value.index()] == 1
    }

    /// Memory for an output that starts out holding an input: the input's own, or a copy. This is
    /// for ops that change only a part, such as a scatter.
    pub fn output_holding(&mut self, input: usize, output: usize, order: &[usize]) -> View {
        match self.overwritable(input, output, order) {
            Some(view) => view,
            None => self.copied(&self.input(input), order),
        }
    }

    /// Memory for all outputs, if they have no elements and so the node needs no kernel.
    pub fn empty_outputs(&mut self) -> Option<Vec<View>> {
        let node = self.node;
        let is_empty = |position: usize| self.output_shape(position).contains(&0);
        // A check must still run, and so must a region that may hold one. A fused group holds none.
        let may_fail = node.op.is_check() || (!node.regions.is_empty() && node.op != Op::Fused);
        if may_fail || !(0..node.outputs.len()).all(is_empty) {
            return None;
        }
        Some(self.row_major_outputs())
    }

    fn row_major_outputs(&mut self) -> Vec<View> {
        (0..self.node.outputs.len()).map(|position| self.output(position)).collect()
    }
}

/// Writing in place.
impl<L: Lowering> Binder<'_, L> {
    /// Where the state lives whose next value this output is.
    pub fn destination(&self, output: usize) -> Option<&View> {
        self.destinations.get(&self.node.outputs[output])
    }

    /// The [`destination`](Self::destination), if the output may be computed straight into it in
    /// the layout `order`.
    pub fn free_destination(&self, output: usize, order: &[usize]) -> Option<View> {
        let state = self.destination(output)?;
        // Before the commit point a later node could still fail, and a failed run must leave the
        // state as it was. The count of reads includes the current node's, so no input overlaps it.
        let is_free = self.committed && self.buffers[state.buffer].reads_left == 0;
        if is_free && state.is_dense_in(order) { Some(state.clone()) } else { None }
    }

    /// An input's view, if the output may overwrite it in the layout `order`.
    ///
    /// The caller's kernel must read each element before it writes the same one.
    pub fn overwritable(&self, input: usize, output: usize, order: &[usize]) -> Option<View> {
        self.overwritable_as(self.graph.ty(self.node.outputs[output]).dtype, input, output, order)
    }

    /// Like [`overwritable`](Self::overwritable), for an output that is stored as `dtype`.
    pub fn overwritable_as(
        &self,
        dtype: DType,
        input: usize,
        output: usize,
        order: &[usize],
    ) -> Option<View> {
        let view = self.input(input);
        let input_type = self.graph.ty(self.node.inputs[input]);
        let output_type = self.graph.ty(self.node.outputs[output]);
        // The input's memory may have a narrower type than its value.
        let fits = input_type.shape == output_type.shape && view.dtype == dtype;
        if !fits || !view.is_dense_in(order) {
            return None;
        }

        // The one read that is left is this one. In `x + transpose(x)` there are two, and writing
        // over either operand would corrupt the other.
        if self.buffers[view.buffer].reads_left != 1 {
            return None;
        }

        // Feeds and constants are never written, and state only by its own next value.
        let updates_this_state =
            self.committed && self.destination(output).is_some_and(|state| state.coincides(&view));
        if updates_this_state || self.covers_a_temporary(&view) { Some(view) } else { None }
    }
}

/// Buffers and copies.
impl<L: Lowering> Binder<'_, L> {
    /// A buffer that holds `tensor` for as long as the plan exists.
    pub fn constant(&mut self, tensor: Tensor) -> View {
        let dtype = tensor.dtype();
        let shape = tensor.shape().to_vec();
        self.add_buffer(Storage::Constant(tensor), dtype, &shape, &row_major(shape.len()))
    }

    /// A new temporary. Unless it becomes an output, it lives only for the current node's kernels.
    pub fn allocate(&mut self, dtype: DType, shape: &[usize], order: &[usize]) -> View {
        self.add_buffer(Storage::Arena { offset: 0, bytes: 0 }, dtype, shape, order)
    }

    /// Ends the life of a temporary of the current node, which none of its later kernels may touch.
    pub fn release(&mut self, temporary: &View) {
        let buffer = &mut self.buffers[temporary.buffer];
        buffer.lifetime.extend_to(self.kernels.len() - 1);
        buffer.is_released = true;
    }

    /// What kind of memory `view` looks at.
    pub fn storage(&self, view: &View) -> &Storage {
        &self.buffers[view.buffer].storage
    }

    /// The size of all of the buffer that `view` looks at.
    pub fn buffer_bytes(&self, view: &View) -> usize {
        self.buffers[view.buffer].lifetime.bytes
    }

    /// `view` without gaps in the layout `order`, copied if it must be.
    pub fn dense(&mut self, view: &View, order: &[usize]) -> View {
        if view.is_dense_in(order) { view.clone() } else { self.copied(view, order) }
    }

    /// A copy of `view` in a new temporary with the layout `order`.
    pub fn copied(&mut self, view: &View, order: &[usize]) -> View {
        let copy = self.allocate(view.dtype, &view.shape, order);
        self.copy(view, &copy);
        copy
    }

    /// Adds a kernel that copies `source` to `target`, unless they are empty.
    pub fn copy(&mut self, source: &View, target: &View) {
        if source.count() > 0 {
            let kernel = self.device.copy(source, target);
            self.push(KernelInfo::new("Copy", self.node), kernel);
        }
    }

    /// `view` under `shape`, copied if strides cannot express that.
    pub fn reshaped(&mut self, view: &View, shape: &[usize]) -> View {
        if let Some(reshaped) = view.reshaped(shape) {
            return reshaped;
        }
        let copy = self.copied(view, &row_major(view.rank()));
        View::row_major(copy.buffer, view.dtype, shape)
    }
}

/// Kernels.
impl<L: Lowering> Binder<'_, L> {
    /// Adds a kernel of the current node.
    pub fn push(&mut self, info: KernelInfo, kernel: L::Kernel) {
        self.kernels.push(BoundKernel { info, origin: self.node.origin.clone(), kernel });
    }

    /// The latest kernel, so that it can take over the current node's work as its epilogue.
    ///
    /// `new_output` is a temporary that was just allocated for that kernel to write.
    pub fn extend_last_kernel(&mut self, new_output: Option<&View>) -> &mut BoundKernel<L::Kernel> {
        let last_kernel = self.kernels.len() - 1;
        if let Some(view) = new_output {
            // Its life would begin with the next kernel, and so it could be given the memory of an
            // operand that the latest one is still reading.
            let lifetime = &mut self.buffers[view.buffer].lifetime;
            lifetime.first = last_kernel;
            lifetime.last = last_kernel;
        }
        &mut self.kernels[last_kernel]
    }

    /// Takes away the memory of a temporary that no kernel touches after all.
    pub fn discard(&mut self, temporary: &View) {
        assert!(self.covers_a_temporary(temporary));
        self.buffers[temporary.buffer].lifetime.bytes = 0;
    }

    /// The result of `op` on `inputs`, if it is a constant or a view, and so needs at most a copy.
    /// `shape` is the result's shape.
    pub fn lower_as_view(
        &mut self,
        op: &Op,
        inputs: &[View],
        shape: &[usize],
    ) -> Result<Option<View>> {
        let view = match op {
            // Now that every dimension is a number, these are all constants.
            Op::Const(_) | Op::Dims { .. } | Op::Iota(_) => {
                let tensor = whaam_reference::evaluate(op, &[], &[])?.remove(0);
                self.constant(tensor)
            }
            Op::Reshape(_) => self.reshaped(&inputs[0], shape),
            Op::Permute(axes) => inputs[0].permuted(axes),
            Op::Broadcast(_) => inputs[0].broadcast(shape),
            Op::Slice(span) => inputs[0].span(span)?,
            Op::StopGradient | Op::Widen => inputs[0].clone(),
            Op::Cast(DType::BF16) if inputs[0].dtype == DType::BF16 => inputs[0].clone(),
            _ => return Ok(None),
        };
        Ok(Some(view))
    }

    /// Lowers a Concat along `axis` as one copy for each input.
    pub fn concat(&mut self, axis: usize) -> View {
        let output = self.output_in(0, &leading_order(&self.inputs()));
        self.concat_into(axis, &output);
        output
    }

    /// Like [`concat`](Self::concat), into memory that the caller has chosen.
    pub fn concat_into(&mut self, axis: usize, output: &View) {
        let mut start = 0;
        for part in &self.inputs() {
            let len = part.shape[axis];
            self.copy(part, &output.sliced(axis, start, len, 1));
            start += len;
        }
    }
}
