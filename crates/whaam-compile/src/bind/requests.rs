//! What lowering a node may ask the binder for.

use whaam_ir::{DType, Op, Result, Tensor};

use super::{Binder, BoundKernel, Lowering, Storage, View, leading_order, row_major};
use crate::KernelInfo;

pub struct DenseOperands {
    pub inputs: Vec<View>,
    pub outputs: Vec<View>,
}

impl<L: Lowering> Binder<'_, L> {
    pub fn input(&self, position: usize) -> View {
        self.view(self.node.inputs[position])
    }

    pub fn inputs(&self) -> Vec<View> {
        self.node.inputs.iter().map(|&input| self.view(input)).collect()
    }

    pub fn output_shape(&self, position: usize) -> Vec<usize> {
        let ty = self.graph.ty(self.node.outputs[position]);
        ty.sizes().expect("sizes are checked before a node is lowered")
    }

    pub fn constant(&mut self, tensor: Tensor) -> View {
        let (dtype, shape) = (tensor.dtype(), tensor.shape().to_vec());
        self.add_buffer(Storage::Constant(tensor), dtype, &shape, &row_major(shape.len()))
    }

    pub fn allocate(&mut self, dtype: DType, shape: &[usize], order: &[usize]) -> View {
        self.add_buffer(Storage::Arena { offset: 0, bytes: 0 }, dtype, shape, order)
    }

    /// Memory for an output in the layout `order`: the state that it updates, or else new.
    pub fn output_in(&mut self, position: usize, order: &[usize]) -> View {
        let dtype = self.graph.ty(self.node.outputs[position]).dtype;
        let destination = self.free_destination(position, order);
        destination.unwrap_or_else(|| self.allocate(dtype, &self.output_shape(position), order))
    }

    /// Row-major memory for an output.
    pub fn output(&mut self, position: usize) -> View {
        self.output_in(position, &row_major(self.output_shape(position).len()))
    }

    /// Where the state lives whose next value this output is.
    pub fn destination(&self, output: usize) -> Option<&View> {
        self.destinations.get(&self.node.outputs[output])
    }

    /// That state, if it has the layout `order` and may be written because nothing reads it any more.
    pub fn free_destination(&self, output: usize, order: &[usize]) -> Option<View> {
        let is_free = |state: &&View| self.committed && self.buffers[state.buffer].reads_left == 0;
        self.destination(output).filter(is_free).filter(|state| state.is_dense_in(order)).cloned()
    }

    /// Whether anything reads an output.
    pub fn is_read(&self, output: usize) -> bool {
        self.use_counts[self.node.outputs[output].index()] > 0
    }

    /// Whether an input is a temporary whose buffer nothing reads after this node.
    pub fn is_last_reader(&self, input: usize) -> bool {
        let view = self.input(input);
        self.buffers[view.buffer].reads_left == 1 && self.owns(&view)
    }

    /// An input's view, if the output may overwrite it in the layout `order`. Nothing else may read
    /// its buffer any more, and state is only overwritten by its own next value, after the commit.
    pub fn overwritable(&self, input: usize, output: usize, order: &[usize]) -> Option<View> {
        let view = self.input(input);
        let same_type =
            self.graph.ty(self.node.inputs[input]) == self.graph.ty(self.node.outputs[output]);
        let is_own_state =
            self.committed && self.destination(output).is_some_and(|state| state.coincides(&view));
        let is_free =
            self.buffers[view.buffer].reads_left == 1 && (is_own_state || self.owns(&view));
        (same_type && is_free && view.is_dense_in(order)).then_some(view)
    }

    /// Memory for an output that starts out holding an input: the input's own, or a copy.
    pub fn output_holding(&mut self, input: usize, output: usize, order: &[usize]) -> View {
        self.overwritable(input, output, order)
            .unwrap_or_else(|| self.copied(&self.input(input), order))
    }

    /// `view` without gaps in the layout `order`, copied if it must be.
    pub fn dense(&mut self, view: &View, order: &[usize]) -> View {
        if view.is_dense_in(order) { view.clone() } else { self.copied(view, order) }
    }

    /// An input in row-major layout.
    pub fn dense_input(&mut self, position: usize) -> View {
        let view = self.input(position);
        self.dense(&view, &row_major(view.rank()))
    }

    pub fn copied(&mut self, view: &View, order: &[usize]) -> View {
        let copy = self.allocate(view.dtype, &view.shape, order);
        self.copy(view, &copy);
        copy
    }

    pub fn copy(&mut self, source: &View, target: &View) {
        if source.count() > 0 {
            let kernel = self.device.copy(source, target);
            self.push(KernelInfo::new("Copy", self.node), kernel);
        }
    }

    /// `view` under `shape`, copied if strides cannot express that.
    pub fn reshaped(&mut self, view: &View, shape: &[usize]) -> View {
        view.reshaped(shape).unwrap_or_else(|| {
            View::row_major(self.copied(view, &row_major(view.rank())).buffer, view.dtype, shape)
        })
    }

    /// The node's inputs and outputs in row-major layout.
    pub fn dense_operands(&mut self) -> DenseOperands {
        let inputs =
            (0..self.node.inputs.len()).map(|position| self.dense_input(position)).collect();
        let outputs = (0..self.node.outputs.len()).map(|position| self.output(position)).collect();
        DenseOperands { inputs, outputs }
    }

    pub fn storage(&self, view: &View) -> &Storage {
        &self.buffers[view.buffer].storage
    }

    pub fn push(&mut self, info: KernelInfo, kernel: L::Kernel) {
        self.kernels.push(BoundKernel { info, origin: self.node.origin.clone(), kernel });
    }

    /// The last step, which takes over the current node and is the first to write `new`.
    pub fn extend_last_kernel(&mut self, new: Option<&View>) -> &mut BoundKernel<L::Kernel> {
        let last = self.kernels.len() - 1;
        if let Some(new) = new {
            let lifetime = &mut self.buffers[new.buffer].lifetime;
            (lifetime.first, lifetime.last) = (last, last);
        }
        &mut self.kernels[last]
    }

    /// Memory for all outputs, if they have no elements and so there is nothing to do.
    pub fn empty_outputs(&mut self) -> Option<Vec<View>> {
        let (node, outputs) = (self.node, 0..self.node.outputs.len());
        let is_idle = outputs.clone().all(|position| self.output_shape(position).contains(&0))
            && !node.op.is_check()
            && (node.regions.is_empty() || node.op == Op::Fused);
        is_idle.then(|| outputs.map(|position| self.output(position)).collect())
    }

    /// The result of `op` on `inputs`, if it takes no kernel but copies.
    pub fn lower_as_view(
        &mut self,
        op: &Op,
        inputs: &[View],
        shape: &[usize],
    ) -> Result<Option<View>> {
        Ok(Some(match op {
            Op::Const(_) | Op::Dims { .. } | Op::Iota(_) => {
                self.constant(whaam_reference::evaluate(op, &[], &[])?.remove(0))
            }
            Op::Reshape(_) => self.reshaped(&inputs[0], shape),
            Op::Permute(axes) => inputs[0].permuted(axes),
            Op::Broadcast(_) => inputs[0].broadcast(shape),
            Op::Slice(span) => inputs[0].span(span)?,
            Op::StopGradient => inputs[0].clone(),
            _ => return Ok(None),
        }))
    }

    pub fn concat(&mut self, axis: usize) -> View {
        let parts = self.inputs();
        let output = self.output_in(0, &leading_order(&parts));
        let mut start = 0;
        for part in &parts {
            self.copy(part, &output.sliced(axis, start, part.shape[axis], 1));
            start += part.shape[axis];
        }
        output
    }
}
