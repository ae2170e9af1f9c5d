//! Builds the loop behind Loop, Scan and SequenceMap.
//!
//! The IR has two loops. `Op::Loop` knows its count before it starts, and `Op::While` carries a
//! condition. In both, a carried value keeps one type, and each *scan output* is stacked over the
//! iterations. ONNX is looser: a carried value may change its shape, as a growing KV cache does. Such a
//! value travels inside a list, whose type says nothing of the shape.
//!
//! Which values need that is found by lowering the body again, with ever less assumed of the carried
//! shapes, until what it gives agrees with what it takes.

use std::collections::BTreeSet;

use whaam_ir::{Builder, DType, Dim, ListOp, Op, Region, Result, TensorType, Val};

use crate::import::captures::{Captures, boxed_type};
use crate::import::partial_type::{PartialType, boxed};
use crate::import::scope::Scope;

/// When a loop ends.
pub(super) struct TripCount<'b> {
    /// The most iterations.
    pub limit: Option<Val<'b>>,
    /// Whether the first iteration runs.
    pub condition: Option<Val<'b>>,
}

impl<'b> TripCount<'b> {
    pub fn counted(b: &'b Builder, count: Dim) -> Self {
        Self::up_to(b.dim_value(count))
    }

    pub fn up_to(limit: Val<'b>) -> Self {
        Self { limit: Some(limit), condition: None }
    }
}

/// What the values that the iterations give for a scan output become.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Collection {
    /// One tensor, whose first axis is the iteration.
    Stack,
    Sequence,
}

/// A loop, but for its body.
pub(super) struct LoopHeader<'a, 'b> {
    /// The outer names that the body's subgraph reads.
    pub captured_names: BTreeSet<&'a str>,
    pub trips: TripCount<'b>,
    /// The carried values before the first iteration.
    pub initial: &'a [Val<'b>],
    /// Other outer values that the body needs, such as the tensors that Scan reads a layer at a time.
    pub invariants: &'a [Val<'b>],
    pub collection: Collection,
}

/// What a body gets.
pub(super) struct Iteration<'i, 'r> {
    /// It counts from 0.
    pub number: Val<'r>,
    pub carried: &'i [Val<'r>],
    pub invariants: &'i [Val<'r>],
}

/// What a body gives.
pub(super) struct BodyOutputs<'r> {
    /// Whether the next iteration runs. By default it does.
    pub condition: Option<Val<'r>>,
    pub carried: Vec<Val<'r>>,
    pub scanned: Vec<Val<'r>>,
}

/// Lowers one iteration. It may be called several times, each with a new region's scope.
pub(super) type Body<'a> =
    dyn for<'r> Fn(&Scope<'_, 'r>, Iteration<'_, 'r>) -> Result<BodyOutputs<'r>> + 'a;

/// What is known, outside the loop, of a body's outputs.
#[derive(Default)]
struct BodySignature {
    carried: Vec<PartialType>,
    scanned: Vec<PartialType>,
    /// Whether the condition may be false.
    may_stop: bool,
}

struct LoweredBody {
    /// It takes the iteration's number, the carried values, the invariants and the captures. It gives
    /// the condition, the carried values and the scanned ones.
    region: Region,
    signature: BodySignature,
}

/// What the IR's loop carries, in this order.
struct State<'b> {
    /// Whether to go on. Only a While has one.
    condition: Option<Val<'b>>,
    /// The body's carried values.
    carried: Vec<Val<'b>>,
    /// A list for each scan output that the IR's loop cannot stack.
    lists: Vec<Val<'b>>,
}

impl<'b> State<'b> {
    fn to_vec(&self) -> Vec<Val<'b>> {
        [self.condition.as_slice(), &self.carried, &self.lists].concat()
    }

    /// Reads a state like this one from the start of `values`, and returns the rest too.
    fn split_like<'v, 'r>(&self, values: &'v [Val<'r>]) -> (State<'r>, &'v [Val<'r>]) {
        let (condition, rest) = values.split_at(usize::from(self.condition.is_some()));
        let (carried, rest) = rest.split_at(self.carried.len());
        let (lists, rest) = rest.split_at(self.lists.len());
        let condition = condition.first().copied();
        (State { condition, carried: carried.to_vec(), lists: lists.to_vec() }, rest)
    }
}

impl Collection {
    /// Whether a scan output of type `ty` is appended to a list. If its shape is known only inside
    /// the loop, it has to be, and is stacked afterwards.
    fn needs_list(self, ty: &PartialType) -> bool {
        self == Self::Sequence || ty.ty().is_none()
    }
}

fn iteration_number_type() -> TensorType {
    TensorType::new(DType::I64, [])
}

impl<'b> Scope<'_, 'b> {
    /// Adds a loop, and gives its last carried values and then its scan outputs.
    pub(super) fn iterate(
        &self,
        header: LoopHeader<'_, 'b>,
        body: &Body<'_>,
    ) -> Result<Vec<Val<'b>>> {
        let b = self.b;
        let collection = header.collection;
        let captures = Captures::new(self, header.captured_names.iter().copied())?;
        let body = self.lower_until_stable(&header, &captures, body)?;
        let known_count = self.known_count(&header.trips, &body.signature)?;
        let limit = header.trips.limit.unwrap_or_else(|| b.dim_value(i64::MAX.into()));

        let mut first = State { condition: None, carried: Vec::new(), lists: Vec::new() };
        if known_count.is_none() {
            let is_allowed = limit.greater(0.0);
            let stated = header.trips.condition;
            first.condition = Some(stated.map_or(is_allowed, |stated| is_allowed & stated));
        }
        for (&value, ty) in header.initial.iter().zip(&body.signature.carried) {
            first.carried.push(boxed(value, ty));
        }
        for ty in &body.signature.scanned {
            if collection.needs_list(ty) {
                first.lists.push(b.scalar(DType::Sequence, 0.0));
            }
        }

        let mut inputs = first.to_vec();
        let carried = inputs.len();
        inputs.push(limit);
        inputs.extend(header.invariants);
        inputs.extend(&captures.values);
        let mut types = vec![iteration_number_type()];
        types.extend(inputs.iter().map(|input| input.ty()));
        let region = b.region(types, |_, inputs| {
            let (state, outer) = first.split_like(&inputs[1..]);
            advance(&body, collection, inputs[0], state, outer)
        })?;

        // A While finds its count as it runs, and gives it to a new symbol.
        let count = known_count.unwrap_or_else(|| self.new_length_symbol());
        let op = match known_count {
            Some(_) => Op::Loop { count, carried },
            None => Op::While { count, carried },
        };
        let outputs = b.node(op, &inputs, vec![region.sliced(&region.outputs).into()]);
        b.check()?;
        let (last, stacks) = first.split_like(&outputs);

        let mut results = Vec::new();
        for (&value, ty) in last.carried.iter().zip(&body.signature.carried) {
            results.push(self.unboxed(value, ty)?);
        }
        let mut lists = last.lists.into_iter();
        let mut stacks = stacks.iter().copied();
        for ty in &body.signature.scanned {
            if !collection.needs_list(ty) {
                results.extend(stacks.next());
            } else if let Some(list) = lists.next() {
                results.push(match collection {
                    Collection::Sequence => self.with_item_type(list, Some(ty.clone())),
                    Collection::Stack => self.stacked(list, ty, 0, count)?,
                });
            }
        }
        Ok(results)
    }

    /// Lowers the body until the types of the carried values no longer change. Each round leaves more
    /// of them open, so it ends.
    fn lower_until_stable(
        &self,
        header: &LoopHeader<'_, 'b>,
        captures: &Captures<'_, 'b>,
        body: &Body<'_>,
    ) -> Result<LoweredBody> {
        let mut carried = self.partial_types(header.initial);
        let invariants = self.partial_types(header.invariants);
        loop {
            let mut lowered = self.lower_body(captures, &carried, &invariants, body)?;
            let mut joined = Vec::new();
            for (taken, given) in carried.iter().zip(&lowered.signature.carried) {
                joined.push(taken.join(given)?);
            }
            if joined == carried {
                lowered.signature.carried = carried;
                return Ok(lowered);
            }
            carried = joined;
        }
    }

    /// Lowers the body once, for inputs of these types.
    fn lower_body(
        &self,
        captures: &Captures<'_, 'b>,
        carried_types: &[PartialType],
        invariant_types: &[PartialType],
        body: &Body<'_>,
    ) -> Result<LoweredBody> {
        // Lengths that are measured inside the body mean nothing outside it.
        let first_measurement = self.context.measurements.get();
        let argument_types = [carried_types, invariant_types].concat();
        let mut input_types = vec![iteration_number_type()];
        input_types.extend(argument_types.iter().map(boxed_type));

        let mut signature = BodySignature::default();
        let region = captures.region(input_types, |scope, inputs| {
            let mut arguments = Vec::new();
            for (&input, ty) in inputs[1..].iter().zip(&argument_types) {
                arguments.push(scope.unboxed(input, ty)?);
            }
            let (carried, invariants) = arguments.split_at(carried_types.len());
            let given = body(&scope, Iteration { number: inputs[0], carried, invariants })?;

            let condition = given.condition.unwrap_or_else(|| scope.b.scalar(DType::Bool, 1.0));
            signature = BodySignature {
                carried: scope.outer_types(&given.carried, first_measurement),
                scanned: scope.outer_types(&given.scanned, first_measurement),
                may_stop: scope.constant_number(condition) != Some(1.0),
            };
            let mut outputs = vec![condition];
            outputs.extend(
                given.carried.iter().zip(carried_types).map(|(&value, ty)| boxed(value, ty)),
            );
            outputs.extend(given.scanned);
            Ok(outputs)
        })?;
        Ok(LoweredBody { region, signature })
    }

    fn partial_types(&self, values: &[Val<'b>]) -> Vec<PartialType> {
        values.iter().map(|&value| self.partial_type(value)).collect()
    }

    /// What stays known of `values` outside the region that began at `first_measurement`.
    pub(super) fn outer_types(
        &self,
        values: &[Val<'b>],
        first_measurement: u32,
    ) -> Vec<PartialType> {
        values.iter().map(|&value| self.partial_type(value).outside(first_measurement)).collect()
    }

    /// The number of iterations, if it is known before the first.
    fn known_count(&self, trips: &TripCount<'b>, body: &BodySignature) -> Result<Option<Dim>> {
        let Some(limit) = trips.limit else { return Ok(None) };
        if body.may_stop {
            return Ok(None);
        }
        // 1 if the loop starts at all, and 0 if not.
        let starts = match trips.condition {
            Some(condition) => self.length(condition)?,
            None => Dim::ONE,
        };
        Ok(Some(self.dims_of(limit)?[0].maximum(Dim::ZERO) * starts))
    }

    /// Stacks the `count` items of `list`, which have the type `item_type`, along a new `axis`.
    pub(super) fn stacked(
        &self,
        list: Val<'b>,
        item_type: &PartialType,
        axis: usize,
        count: Dim,
    ) -> Result<Val<'b>> {
        let mut shape = self.item_shape(list, self.b.dim_value(Dim::ZERO), item_type)?;
        self.b.check()?;
        shape.insert(axis, count);
        let join = ListOp::Join { axis, keeps: false, ty: TensorType::new(item_type.dtype, shape) };
        Ok(self.b.op(join, &[list, self.b.filled(DType::I64, &[count], 1.0)]))
    }
}

/// One iteration of the IR's loop. `outer` is the limit, the invariants and the captures. Gives the
/// next [`State`], and then the values to stack.
fn advance<'r>(
    body: &LoweredBody,
    collection: Collection,
    number: Val<'r>,
    state: State<'r>,
    outer: &[Val<'r>],
) -> Result<Vec<Val<'r>>> {
    let limit = outer[0];
    let arguments = [&[number], &state.carried[..], &outer[1..]].concat();
    let outputs = number.builder.inline(&body.region, &arguments)?;
    let (carried, scanned) = outputs[1..].split_at(state.carried.len());

    // Only a While uses this, but it checks the types of the condition and the limit for both loops.
    let goes_on = outputs[0] & (number + 1.0).less(limit);
    let condition = state.condition.and(Some(goes_on));
    let mut next = State { condition, carried: carried.to_vec(), lists: Vec::new() };
    let mut to_stack = Vec::new();
    for (&value, ty) in scanned.iter().zip(&body.signature.scanned) {
        if collection.needs_list(ty) {
            let list = state.lists[next.lists.len()];
            next.lists.push(list.inserted(number, value));
        } else {
            to_stack.push(value);
        }
    }
    Ok([next.to_vec(), to_stack].concat())
}
