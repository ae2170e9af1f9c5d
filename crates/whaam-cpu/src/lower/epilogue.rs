//! Lets a matmul or a convolution take over the elementwise nodes that follow it, as its *epilogue*.
//!
//! For `relu(x w + b)`, the matmul then applies the ReLU to each tile of its result while that is in
//! cache, and no second pass over memory is needed. Even Adam can be an epilogue, of the matmul that
//! gives a weight's gradient.
//!
//! A matmul is *open* as long as its kernel is the last of the plan. When the next node is lowered and
//! turns out to fit, it is appended to the epilogue, and that last kernel is replaced. The *running
//! value* is the result of the matmul and all epilogue ops so far.
//!
//! A Cast to bf16 stores a rounded copy of the running value. If that is all that is left of the
//! result, as it is after Adam, the result in f32 may need no memory at all.

use std::sync::Arc;

use whaam_compile::bind::{View, channels_last, group_name};
use whaam_ir::{DType, Graph, Op};
use whaam_kernels::gemm::epilogue::{Epilogue, EpilogueOp, Function, MAX_OPS};
use whaam_kernels::{Disjoint, Workers, elementwise};

use super::emit::Emit;
use super::narrow::FloatSlot;
use super::{Binder, adam};
use crate::frame::{Frame, Slot};
use crate::plan::Kernel;
use crate::tiled::Routine;
use crate::view::InMemory;

/// A matmul or a convolution, which is given its epilogue when it runs.
pub(super) type MatMulKernel = dyn Fn(&Frame<'_>, &mut Workers<'_>, Epilogue<'_>) + Send + Sync;

/// A matmul whose kernel is still the last of the plan.
pub(super) struct OpenMatMul {
    kernel: Arc<MatMulKernel>,
    ops: Vec<PlannedOp>,
    /// Where later nodes find the running value.
    running_value: View,
    /// If that is a copy in bf16: whether nothing else reads the floats that it was rounded from.
    may_overwrite_unrounded: bool,
    result_buffer: usize,
    /// Whether the kernel can do without the result's memory.
    can_drop_result: bool,
    /// Whether nothing but the epilogue reads the result.
    consumes_result: bool,
    /// The kernel works tile by tile. So its epilogue must not write a buffer that later tiles still
    /// read, or read one that they have yet to write.
    read_buffers: Vec<usize>,
    written_buffers: Vec<usize>,
    summing: Option<Summing>,
}

/// The form of a kernel that also sums each channel of the image that it leaves in its result.
pub(super) struct Summing {
    /// The kernel writes so many rows of sums, which are still to be added up.
    pub rows: usize,
    pub result: View,
    /// Makes the kernel, given the memory for those rows.
    pub kernel: Box<dyn FnOnce(Slot) -> Arc<MatMulKernel>>,
}

/// An [`EpilogueOp`] with slots in place of slices.
#[derive(Clone, Copy)]
struct PlannedOp {
    function: PlannedFunction,
    /// Where the running value goes from this op on, if the earlier one must be kept.
    target: Option<Slot>,
}

/// A [`Function`] with slots in place of slices.
#[derive(Clone, Copy)]
enum PlannedFunction {
    Unary(elementwise::Unary),
    Binary { function: elementwise::Binary, other: FloatSlot, value_first: bool },
    Adam { coefficients: Slot, state: [Slot; 3] },
    StoreBf16(Slot),
}

/// Adds a matmul or a convolution, and leaves it open. It writes `result`, and reads the node's inputs
/// and `operands`, which may be copies of those.
pub(super) fn emit_matmul(
    binder: &mut Binder<'_>,
    name: &str,
    flops: u64,
    operands: &[Slot],
    result: &View,
    kernel: Arc<MatMulKernel>,
) {
    let mut read_buffers: Vec<_> = binder.inputs().iter().map(|view| view.buffer).collect();
    read_buffers.extend(operands.iter().map(|slot| slot.buffer));
    let matmul = OpenMatMul {
        kernel,
        ops: Vec::new(),
        running_value: result.clone(),
        may_overwrite_unrounded: false,
        result_buffer: result.buffer,
        can_drop_result: false,
        consumes_result: false,
        read_buffers,
        written_buffers: vec![result.buffer],
        summing: None,
    };
    binder.emit_boxed(name, flops, matmul.to_kernel());
    if binder.options.fuse_epilogues {
        binder.device.open_matmul = Some(matmul);
    }
}

/// Says that the matmul that was just added needs no memory for a result that its epilogue consumes.
pub(super) fn allow_dropping_result(binder: &mut Binder<'_>) {
    if let Some(matmul) = &mut binder.device.open_matmul {
        matmul.can_drop_result = true;
    }
}

/// Says that the kernel that was just added can also sum its channels.
pub(super) fn allow_summing(binder: &mut Binder<'_>, summing: Summing) {
    if let Some(matmul) = &mut binder.device.open_matmul {
        matmul.summing = Some(summing);
    }
}

/// Lets the open kernel begin the current node, a sum to `shape`, if it can. Returns a much smaller image
/// that has the same sum.
pub(super) fn try_append_channel_sums(binder: &mut Binder<'_>, shape: &[usize]) -> Option<View> {
    let input = binder.input(0);
    let matmul = binder.device.open_matmul.as_mut()?;
    let result = &matmul.summing.as_ref()?.result;
    let mut sums_shape = vec![1; result.rank()];
    sums_shape[1] = result.shape[1];
    let order = channels_last(result.rank());
    let is_result =
        input.buffer == result.buffer && input.shape == result.shape && input.is_dense_in(&order);
    if !is_result || !matmul.is_running_value(&input) || shape != sums_shape {
        return None;
    }

    let summing = matmul.summing.take()?;
    sums_shape[0] = summing.rows;
    let sums = binder.allocate(DType::F32, &sums_shape, &order);
    binder.device.open_matmul.as_mut()?.kernel = (summing.kernel)(sums.slot());
    append(binder, "Sum", &[], Some(&sums));
    // A further op would change the values before they are summed.
    binder.device.open_matmul = None;
    Some(sums)
}

/// Appends the current node, the elementwise `group`, to the open matmul if it can. Returns its output.
pub(super) fn try_append_group(binder: &mut Binder<'_>, group: &Graph) -> Option<View> {
    let matmul = binder.device.open_matmul.as_ref()?;
    // State may be written only after the commit point, which the matmul may come before.
    if binder.destination(0).is_some() {
        return None;
    }
    let inputs = binder.inputs();
    let position = inputs.iter().position(|input| matmul.is_running_value(input))?;
    let running_value = &inputs[position];
    let is_rounded = running_value.dtype == DType::BF16;
    let mut functions = matmul.as_functions(group, &inputs, position)?;
    if is_rounded {
        functions.insert(0, PlannedFunction::Unary(elementwise::Unary::RoundToBf16));
    }
    let may_overwrite =
        if is_rounded { matmul.may_overwrite_unrounded } else { binder.is_last_reader(position) };

    let name = group_name(group);
    let order = running_value.order();
    if narrows_result(group) {
        // There is no other memory for what the functions compute.
        if !functions.is_empty() && !may_overwrite {
            return None;
        }
        let output = binder.output_in(0, &order);
        functions.push(PlannedFunction::StoreBf16(output.slot()));
        if may_overwrite && !is_rounded {
            consume(binder, running_value);
        }
        append(binder, &name, &functions, Some(&output));
        binder.device.open_matmul.as_mut()?.may_overwrite_unrounded = may_overwrite;
        return Some(output);
    }
    if let Some(output) = binder.overwritable(position, 0, &order) {
        append(binder, &name, &functions, None);
        return Some(output);
    }
    // Something else still reads the running value, as a backward pass reads an activation's input.
    let output = binder.output_in(0, &order);
    append(binder, &name, &functions, Some(&output));
    Some(output)
}

/// Whether the last node of `group` rounds its result to bf16.
fn narrows_result(group: &Graph) -> bool {
    group.nodes().last().is_some_and(|node| node.op == Op::Cast(DType::BF16))
}

/// Records that no node after the epilogue reads `running_value`.
fn consume(binder: &mut Binder<'_>, running_value: &View) {
    let matmul = binder.device.open_matmul.as_mut().expect("a matmul is open");
    if running_value.buffer == matmul.result_buffer {
        matmul.consumes_result = true;
        if matmul.can_drop_result {
            binder.discard(running_value);
        }
    }
}

/// Appends the current node, Adam, to the matmul that computes its gradient if it can. Each part of the
/// gradient is then used as soon as it is finished. Returns the weight and its moments.
pub(super) fn try_append_adam(binder: &mut Binder<'_>) -> Option<Vec<View>> {
    let matmul = binder.device.open_matmul.as_ref()?;
    let gradient = binder.input(adam::GRADIENT);
    let coefficients = binder.input(adam::COEFFICIENTS);
    let can_read_coefficients =
        coefficients.is_row_major() && !matmul.written_buffers.contains(&coefficients.buffer);
    let is_result = matmul.is_running_value(&gradient) && gradient.dtype == DType::F32;
    if !(is_result && matmul.has_room(1) && can_read_coefficients) {
        return None;
    }

    // The update must be in place, in the gradient's layout, on memory that the matmul does not use.
    let mut state = Vec::new();
    for position in 0..3 {
        let view = binder.overwritable(position, position, &gradient.order())?;
        if matmul.read_buffers.contains(&view.buffer)
            || matmul.written_buffers.contains(&view.buffer)
        {
            return None;
        }
        state.push(view);
    }

    let function = PlannedFunction::Adam {
        coefficients: coefficients.slot(),
        state: [state[0].slot(), state[1].slot(), state[2].slot()],
    };
    if binder.is_last_reader(adam::GRADIENT) {
        consume(binder, &gradient);
    }
    append(binder, "Adam", &[function], None);
    // A further op might read the weight, which is only partly updated while the kernel runs.
    binder.device.open_matmul = None;
    Some(state)
}

/// Makes the current node part of the open matmul. Its result goes to `new_target`, or else over the
/// running value. A target of bf16 is written by the last of the `functions`.
fn append(
    binder: &mut Binder<'_>,
    name: &str,
    functions: &[PlannedFunction],
    new_target: Option<&View>,
) {
    let inputs = binder.inputs();
    let matmul = binder.device.open_matmul.as_mut().expect("a matmul is open");
    // The first op moves the running value, and the others work on it where it then is.
    let mut target = new_target.filter(|view| view.dtype == DType::F32).map(View::slot);
    for &function in functions {
        matmul.ops.push(PlannedOp { function, target: target.take() });
    }
    matmul.read_buffers.extend(inputs.iter().map(|view| view.buffer));
    if let Some(new_target) = new_target {
        matmul.written_buffers.push(new_target.buffer);
        matmul.running_value = new_target.clone();
    }
    let kernel = matmul.to_kernel();

    let mut sources = binder.node.sources();
    let last = binder.extend_last_kernel(new_target);
    last.kernel = kernel;
    last.info.name = format!("{}+{name}", last.info.name);
    sources.retain(|source| !last.info.sources.contains(source));
    last.info.sources.extend(sources);
}

impl OpenMatMul {
    /// Whether `view` is all of the running value, however its axes are grouped or ordered.
    fn is_running_value(&self, view: &View) -> bool {
        view.buffer == self.running_value.buffer
            && view.offset == self.running_value.offset
            && view.count() == self.running_value.count()
            && view.is_dense_in(&view.order())
    }

    fn has_room(&self, further_ops: usize) -> bool {
        self.ops.len() + further_ops <= MAX_OPS
    }

    /// `group` as a list of functions of its input at `position`. That needs a plain chain of f32 ops:
    /// each reads the result of the one before it once, and besides that only an input of the group.
    /// A last Cast to bf16 is left out.
    fn as_functions(
        &self,
        group: &Graph,
        inputs: &[View],
        position: usize,
    ) -> Option<Vec<PlannedFunction>> {
        let order = inputs[position].order();
        let mut running = group.inputs[position];
        // A rounded running value takes one more op.
        if !self.has_room(group.nodes().len() + 1) || group.ty(running).dtype != DType::F32 {
            return None;
        }
        let mut functions = Vec::new();
        for node in group.nodes() {
            let is_last = node.outputs == group.outputs;
            if is_last && narrows_result(group) && node.inputs == [running] {
                break;
            }
            if group.ty(node.outputs[0]).dtype != DType::F32 {
                return None;
            }
            functions.push(match (Routine::for_node(group, node)?, &node.inputs[..]) {
                (Routine::Unary(function), &[operand]) if operand == running => {
                    PlannedFunction::Unary(function)
                }
                (Routine::Binary(function), &[left, right])
                    if (left == running) != (right == running) =>
                {
                    let value_first = left == running;
                    let other = if value_first { right } else { left };
                    let other_position = group.inputs.iter().position(|&input| input == other)?;
                    let other = self.repeated_part(&inputs[other_position], &order)?;
                    PlannedFunction::Binary { function, other, value_first }
                }
                _ => return None,
            });
            running = node.outputs[0];
        }
        Some(functions)
    }

    /// The contiguous floats that `operand` repeats when it is read in `order`, if the epilogue may read
    /// them. For a bias that is one row, and for a residual it is the whole tensor.
    fn repeated_part(&self, operand: &View, order: &[usize]) -> Option<FloatSlot> {
        let is_float = operand.dtype == DType::F32 || operand.dtype.is_half();
        if !is_float || self.written_buffers.contains(&operand.buffer) {
            return None;
        }
        let repeating_axes = order.iter().take_while(|&&axis| operand.repeats_along(axis)).count();
        let part = operand.permuted(&order[repeating_axes..]);
        if part.is_row_major() { Some(FloatSlot::of(&part)) } else { None }
    }

    /// The matmul with the epilogue that it has so far.
    fn to_kernel(&self) -> Kernel {
        let kernel = Arc::clone(&self.kernel);
        let planned_ops = self.ops.clone();
        let consumes_result = self.consumes_result;
        Box::new(move |frame, workers| {
            // This list has a fixed capacity, and does not allocate.
            let mut ops = planned_ops.iter().map(|op| op.borrow_from(frame)).collect();
            let epilogue = Epilogue::new(&mut ops);
            kernel(
                frame,
                workers,
                if consumes_result { epilogue.consuming_result() } else { epilogue },
            );
            Ok(())
        })
    }
}

impl PlannedOp {
    fn borrow_from<'f>(self, frame: &'f Frame<'_>) -> EpilogueOp<'f> {
        let shared_by_threads = |slot: Slot| Disjoint::new(frame.write(slot));
        let function = match self.function {
            PlannedFunction::Unary(function) => Function::Unary(function),
            PlannedFunction::Binary { function, other, value_first } => {
                Function::Binary { function, other: other.read(frame), value_first }
            }
            PlannedFunction::Adam { coefficients, state } => Function::Adam {
                coefficients: frame.read(coefficients)[0],
                state: state.map(shared_by_threads).into(),
            },
            PlannedFunction::StoreBf16(slot) => {
                Function::StoreBf16(Disjoint::new(frame.write(slot)))
            }
        };
        EpilogueOp { function, target: self.target.map(shared_by_threads) }
    }
}
