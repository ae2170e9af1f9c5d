//! Elementwise work on the result of a matmul or a convolution, done while each part of it is still
//! in cache.
//!
//! An epilogue is a short chain of ops on a running value, such as "GELU, then add the residual". As
//! separate kernels, each would read the whole result from memory and write it back.
//!
//! A *task* is one thread's rectangle of the result.

use arrayvec::ArrayVec;

use super::prefetch::TensorMemory;
use crate::elementwise::{Binary, Unary};
use crate::floats::narrow_to_bf16;
use crate::nn::adam;
use crate::parallel::TASK_ELEMENTS;
use crate::shape::chunk_range;
use crate::{Disjoint, Floats, Isa, Workers};

/// The most ops in one epilogue.
pub const MAX_OPS: usize = 8;
/// The most tensors that those can touch: Adam's three, and a target.
const MAX_TENSORS: usize = 4 * MAX_OPS;

/// The most elements that pass through the ops at once. They stay in the first-level cache.
const CHUNK_LEN: usize = 1024;
/// The number of floats of scratch memory that an epilogue needs.
pub(crate) const SCRATCH_LEN: usize = CHUNK_LEN;

/// What one op computes from the running value.
pub enum Function<'a> {
    /// A function of the value alone.
    Unary(Unary),
    /// A function of the value and of another operand.
    Binary {
        /// The function.
        function: Binary,
        /// The other operand in the result's layout. It repeats if it is shorter, as a bias does.
        other: Floats<'a>,
        /// Whether the running value is the function's first argument.
        value_first: bool,
    },
    /// Takes the value as the gradient for [`adam::update`], and leaves it as it is.
    Adam {
        /// Those of the update.
        coefficients: adam::Coefficients,
        /// The weight and its moments.
        state: adam::State<Disjoint<'a, f32>>,
    },
    /// Writes the value to this tensor of bf16, and leaves it as it is.
    StoreBf16(Disjoint<'a, u16>),
}

/// One op of an [`Epilogue`].
pub struct EpilogueOp<'a> {
    /// What it computes.
    pub function: Function<'a>,
    /// Where its result goes, if the value before it must be kept. Otherwise it overwrites that.
    pub target: Option<Disjoint<'a, f32>>,
}

/// The ops of one epilogue, in order. Collecting them does not allocate.
pub type EpilogueOps<'a> = ArrayVec<EpilogueOp<'a>, MAX_OPS>;

/// The exclusive right to run a chain of ops. The default has none.
///
/// Ops write to memory, so this is neither `Copy` nor `Clone`, and a kernel takes it by value. Two
/// kernels cannot be given the same ops at once:
///
/// ```compile_fail,E0499
/// use whaam_kernels::gemm::epilogue::{Epilogue, EpilogueOps};
///
/// let mut ops = EpilogueOps::new();
/// let both = [Epilogue::new(&mut ops), Epilogue::new(&mut ops)];
/// ```
#[derive(Default)]
pub struct Epilogue<'a> {
    ops: &'a [EpilogueOp<'a>],
    consumes_result: bool,
}

/// The `scratch.len()` elements from `offset` of `pattern` repeated for ever. They are copied to
/// `scratch` only if they are narrow, or pass the end of the pattern.
fn repeated<'s>(isa: Isa, pattern: Floats<'s>, offset: usize, scratch: &'s mut [f32]) -> &'s [f32] {
    let len = pattern.len();
    // The test spares an operand of full size the division.
    let start = if offset < len { offset } else { offset % len };
    if start + scratch.len() <= len {
        return pattern.read(isa, start..start + scratch.len(), scratch);
    }
    if let Floats::F32(&[scalar]) = pattern {
        scratch.fill(scalar);
        return scratch;
    }
    let (head, repeats) = scratch.split_at_mut(len - start);
    pattern.copy_to(isa, start, head);
    for repeat in repeats.chunks_mut(len) {
        pattern.copy_to(isa, 0, repeat);
    }
    scratch
}

impl EpilogueOp<'_> {
    /// Applies the op to `values`, which are the elements from `offset` on. Returns where the running
    /// value is afterwards.
    ///
    /// # Safety
    ///
    /// Nothing else may use those elements of the op's tensors while the result is in use.
    #[inline(always)]
    unsafe fn apply<'v>(
        &'v self,
        isa: Isa,
        offset: usize,
        values: &'v mut [f32],
        scratch: &mut [f32],
    ) -> &'v mut [f32] {
        if let Function::StoreBf16(tensor) = &self.function {
            // SAFETY: the caller has these elements to itself.
            narrow_to_bf16(isa, values, unsafe { tensor.part(offset, values.len()) });
            return values;
        }
        if let Function::Adam { coefficients, state } = &self.function {
            // SAFETY: the caller has these elements to itself.
            unsafe { state.update_at(isa, *coefficients, offset, values) };
            return values;
        }

        // An input of `None` is found in the output.
        let mut input = None;
        let out = match &self.target {
            Some(target) => {
                input = Some(&*values);
                // SAFETY: the caller has these elements to itself.
                unsafe { target.part(offset, values.len()) }
            }
            None => values,
        };
        match self.function {
            Function::Unary(function) => function.apply(isa, input, out),
            Function::Binary { function, other, value_first } => {
                let other = Some(repeated(isa, other, offset, &mut scratch[..out.len()]));
                let operands = if value_first { [input, other] } else { [other, input] };
                function.apply(isa, operands, out);
            }
            Function::Adam { .. } | Function::StoreBf16(_) => unreachable!("handled above"),
        }
        out
    }
}

impl<'a> Epilogue<'a> {
    /// Borrows `ops` exclusively.
    pub fn new(ops: &'a mut EpilogueOps<'_>) -> Self {
        Self { ops, consumes_result: false }
    }

    /// Says that nothing but the ops reads the result, which therefore need not be stored.
    pub fn consuming_result(self) -> Self {
        Self { consumes_result: true, ..self }
    }

    pub(crate) fn reborrow(&mut self) -> Epilogue<'_> {
        Epilogue { ops: self.ops, consumes_result: self.consumes_result }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.ops.is_empty()
    }

    /// Whether the result need not be stored, because nothing reads it after this has.
    pub(crate) fn consumes_result(&self) -> bool {
        self.consumes_result
    }

    /// For prefetching: the tensors that the ops read or write at the offsets of a result of `len`.
    pub(crate) fn tensors(&self, len: usize) -> ArrayVec<TensorMemory, MAX_TENSORS> {
        let mut tensors = ArrayVec::new();
        for op in self.ops {
            match &op.function {
                Function::Adam { state, .. } => {
                    for tensor in [&state.weight, &state.first_moment, &state.second_moment] {
                        tensors.push(TensorMemory::at(tensor.as_ptr()));
                    }
                }
                Function::StoreBf16(tensor) => tensors.push(TensorMemory::at(tensor.as_ptr())),
                // A matmul that skips rows has fewer than its tensors.
                &Function::Binary { other, .. } if other.len() >= len => {
                    tensors.push(TensorMemory::of(other));
                }
                Function::Binary { .. } | Function::Unary(_) => {}
            }
            if let Some(target) = &op.target {
                tensors.push(TensorMemory::at(target.as_ptr()));
            }
        }
        tensors
    }

    /// Runs the ops on `values`, which are the result's elements from `offset` on.
    ///
    /// # Safety
    ///
    /// No other call that is under way may have any of these elements.
    pub(crate) unsafe fn apply(
        &self,
        isa: Isa,
        offset: usize,
        values: &mut [f32],
        scratch: &mut [f32],
    ) {
        for (index, chunk) in values.chunks_mut(CHUNK_LEN).enumerate() {
            let mut running = chunk;
            for op in self.ops {
                // SAFETY: the caller has these elements to itself.
                running = unsafe { op.apply(isa, offset + index * CHUNK_LEN, running, scratch) };
            }
        }
    }

    /// Runs the ops on a whole result, in a pass of their own.
    pub(crate) fn apply_to_all(&mut self, workers: &mut Workers<'_>, out: &mut [f32]) {
        if self.is_empty() {
            return;
        }
        let isa = workers.isa;
        let out = Disjoint::new(out);
        workers.for_each(out.len().div_ceil(TASK_ELEMENTS), &|task, scratch| {
            let elements = chunk_range(task, TASK_ELEMENTS, out.len());
            // SAFETY: each task has its own elements, and the epilogue is borrowed exclusively.
            unsafe {
                let values = out.part(elements.start, elements.len());
                self.apply(isa, elements.start, values, scratch);
            }
        });
    }
}
