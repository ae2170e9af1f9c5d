//! Elementwise work on a product's result, done while each part of it is still in cache.

use arrayvec::ArrayVec;

use crate::elementwise::{Binary, Unary};
use crate::nn::adam;
use crate::parallel::TASK_ELEMENTS;
use crate::{Disjoint, Isa, Workers};

/// The most stages in one epilogue.
pub const MAX_OPS: usize = 6;

/// The most elements that pass through the stages at once.
const CHUNK: usize = 1024;
/// The number of floats of scratch memory that an epilogue needs.
pub(crate) const SCRATCH: usize = CHUNK;

/// What one stage computes from the running value.
pub enum Function<'a> {
    /// A function of the value alone.
    Unary(Unary),
    /// A function of the value and of another operand.
    Binary {
        /// The function.
        function: Binary,
        /// The other operand in the result's layout. It repeats if it is shorter, as a bias does.
        other: &'a [f32],
        /// Whether the running value is the function's first argument.
        value_first: bool,
    },
    /// Takes the value as the gradient for [`adam::update`], and leaves it as it is.
    Adam {
        /// Those of the update.
        coefficients: adam::Coefficients,
        /// The weight and its moments.
        state: adam::State<Disjoint<'a, f32>>,
        /// Whether nothing reads the gradient afterwards.
        is_last_reader: bool,
    },
}

/// One step of an [`Epilogue`].
pub struct EpilogueOp<'a> {
    /// What it computes.
    pub function: Function<'a>,
    /// Where the running value lives from here on, if the earlier one must be kept.
    pub target: Option<Disjoint<'a, f32>>,
}

/// The ops of one epilogue, in order. Collecting them does not allocate.
pub type EpilogueOps<'a> = ArrayVec<EpilogueOp<'a>, MAX_OPS>;

/// The exclusive right to run a chain of ops. Ops write to memory, so this is neither `Copy` nor
/// `Clone`, and a kernel takes it by value.
#[derive(Default)]
pub struct Epilogue<'a>(&'a [EpilogueOp<'a>]);

/// The elements `offset..offset + len` of `pattern` repeated for ever.
fn repeated<'s>(pattern: &'s [f32], offset: usize, room: &'s mut [f32]) -> &'s [f32] {
    let start = if offset < pattern.len() { offset } else { offset % pattern.len() };
    match pattern {
        _ if start + room.len() <= pattern.len() => return &pattern[start..][..room.len()],
        &[number] => room.fill(number),
        _ => {
            let (head, rest) = room.split_at_mut(pattern.len() - start);
            head.copy_from_slice(&pattern[start..]);
            rest.chunks_mut(pattern.len())
                .for_each(|run| run.copy_from_slice(&pattern[..run.len()]));
        }
    }
    room
}

impl<'a> Epilogue<'a> {
    /// Borrows `ops` exclusively.
    pub fn new(ops: &'a mut EpilogueOps<'_>) -> Self {
        Self(ops)
    }

    pub(crate) fn reborrow(&mut self) -> Epilogue<'_> {
        Epilogue(self.0)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the result need not be stored, once this has seen it.
    pub(crate) fn consumes(&self) -> bool {
        matches!(
            self.0[..],
            [EpilogueOp { function: Function::Adam { is_last_reader: true, .. }, .. }]
        )
    }

    /// How many bytes from `out` each tensor lies that is read or written at the same offsets.
    pub(crate) fn distances(&self, out: &Disjoint<'_, f32>) -> ArrayVec<usize, { 3 * MAX_OPS }> {
        let (mut addresses, address) =
            (ArrayVec::new(), |tensor: &Disjoint<'_, f32>| tensor.start().addr());
        for EpilogueOp { function, target } in self.0 {
            match function {
                Function::Adam { state, .. } => addresses.extend(state.tensors().map(address)),
                Function::Binary { other, .. } if other.len() == out.len() => {
                    addresses.push(other.as_ptr().addr())
                }
                _ => {}
            }
            addresses.extend(target.as_ref().map(address));
        }
        addresses.iter_mut().for_each(|own| *own = own.wrapping_sub(address(out)));
        addresses
    }

    /// Finishes `values`, which are the result's elements from `offset` on.
    ///
    /// # Safety
    ///
    /// No other call that is under way may have any of these offsets.
    pub(crate) unsafe fn apply(
        &self,
        isa: Isa,
        offset: usize,
        values: &mut [f32],
        scratch: &mut [f32],
    ) {
        for (index, mut values) in values.chunks_mut(CHUNK).enumerate() {
            let (at, len) = (offset + index * CHUNK, values.len());
            for EpilogueOp { function, target } in self.0 {
                if let Function::Adam { coefficients, state, .. } = function {
                    // SAFETY: the caller has these offsets to itself.
                    let state = state.tensors().map(|tensor| unsafe { tensor.part(at, len) });
                    adam::update_run(isa, *coefficients, values, state);
                    continue;
                }
                // SAFETY: as above.
                let target = target.as_ref().map(|target| unsafe { target.part(at, len) });
                let x = target.map(|target| &*std::mem::replace(&mut values, target));
                match *function {
                    Function::Unary(function) => function.apply(isa, x, values),
                    Function::Binary { function, other, value_first } => {
                        let other = Some(repeated(other, at, &mut scratch[..len]));
                        function.apply(
                            isa,
                            if value_first { [x, other] } else { [other, x] },
                            values,
                        );
                    }
                    Function::Adam { .. } => {}
                }
            }
        }
    }

    /// Finishes a whole result, in a pass of its own.
    pub(crate) fn apply_to_all(&self, workers: &mut Workers<'_>, out: &mut [f32]) {
        let (isa, len, out) =
            (workers.isa, if self.is_empty() { 0 } else { out.len() }, Disjoint::new(out));
        workers.for_each(len.div_ceil(TASK_ELEMENTS), &|task, scratch| {
            let at = task * TASK_ELEMENTS;
            // SAFETY: each task has its own offsets.
            unsafe { self.apply(isa, at, out.part(at, TASK_ELEMENTS.min(len - at)), scratch) };
        });
    }
}
