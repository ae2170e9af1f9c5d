//! Builds the loop behind Loop, Scan and SequenceMap.
//!
//! A carried value whose shape changes travels in a list. Which ones do is found by lowering the body
//! until what it gives agrees with what it takes.

use std::collections::BTreeSet;

use whaam_ir::{Builder, DType, Dim, ListOp, Op, Region, Result, TensorType, Val};

use crate::import::captures::{Captures, boxed_type};
use crate::import::partial_type::{PartialType, boxed};
use crate::import::scope::Scope;

/// A loop runs at most `limit` times, and not at all unless `go` holds.
pub(super) struct TripCount<'b> {
    pub limit: Option<Val<'b>>,
    pub go: Option<Val<'b>>,
}

impl<'b> TripCount<'b> {
    pub fn counted(b: &'b Builder, count: Dim) -> Self {
        Self { limit: Some(b.dim_value(count)), go: None }
    }
}

/// What a body gets.
pub(super) struct Iteration<'i, 'r> {
    pub number: Val<'r>,
    pub carried: &'i [Val<'r>],
    /// Values from outside that have no name.
    pub extra: &'i [Val<'r>],
}

/// What a body gives.
pub(super) struct Step<'r> {
    pub go: Option<Val<'r>>,
    pub carried: Vec<Val<'r>>,
    pub scanned: Vec<Val<'r>>,
}

pub(super) type Body<'a> =
    dyn for<'r> Fn(&Scope<'_, 'r>, Iteration<'_, 'r>) -> Result<Step<'r>> + 'a;

/// A body that takes the iteration, the carried values, the extra ones and the captures, and gives
/// whether to go on, the carried values and the scanned ones.
struct Lowered {
    region: Region,
    carried: Vec<PartialType>,
    scanned: Vec<PartialType>,
    may_stop: bool,
}

impl<'b> Scope<'_, 'b> {
    fn lower_body(
        &self,
        captures: &Captures<'_, 'b>,
        [initial, extra]: [&[Val<'b>]; 2],
        body: &Body<'_>,
    ) -> Result<Lowered> {
        let forms = |values: &[Val<'b>]| {
            values.iter().map(|&value| self.partial_type(value)).collect::<Vec<_>>()
        };
        let (mut carried, extra) = (forms(initial), forms(extra));
        loop {
            let (first, mut given) = (self.context.measurements.get(), None);
            let types = [TensorType::new(DType::I64, [])]
                .into_iter()
                .chain(carried.iter().chain(&extra).map(boxed_type));
            let region = captures.region(types.collect(), |scope, inputs| {
                let values = inputs[1..]
                    .iter()
                    .zip(carried.iter().chain(&extra))
                    .map(|(&input, form)| scope.unboxed(input, form));
                let values = values.collect::<Result<Vec<_>>>()?;
                let (own, extra) = values.split_at(carried.len());
                let step = body(&scope, Iteration { number: inputs[0], carried: own, extra })?;
                let forms = |values: &[_]| {
                    values
                        .iter()
                        .map(|&value| scope.partial_type(value).outside(first))
                        .collect::<Vec<_>>()
                };
                let go = step.go.unwrap_or_else(|| scope.b.scalar(DType::Bool, 1.0));
                given = Some((
                    forms(&step.carried),
                    forms(&step.scanned),
                    scope.constant_number(go) != Some(1.0),
                ));
                let next =
                    step.carried.iter().zip(&carried).map(|(&value, form)| boxed(value, form));
                Ok([go].into_iter().chain(next).chain(step.scanned).collect())
            })?;
            let (next, scanned, may_stop) = given.unwrap_or_default();
            let joined =
                carried.iter().zip(&next).map(|(a, b)| a.join(b)).collect::<Result<Vec<_>>>()?;
            if joined == carried {
                return Ok(Lowered { region, carried, scanned, may_stop });
            }
            carried = joined;
        }
    }

    /// The number of iterations, if it is known before the first.
    fn count(&self, trips: &TripCount<'b>, body: &Lowered) -> Result<Option<Dim>> {
        let Some(limit) = trips.limit.filter(|_| !body.may_stop) else { return Ok(None) };
        let go = trips.go.map_or(Ok(Dim::ONE), |go| self.length(go))?;
        Ok(Some(self.dims_of(limit)?[0].maximum(Dim::ZERO) * go))
    }

    /// Gives the last carried values and then the scanned ones: stacked, or as sequences if it `lists`.
    pub(super) fn iterate(
        &self,
        names: BTreeSet<&str>,
        trips: TripCount<'b>,
        [initial, extra]: [&[Val<'b>]; 2],
        lists: bool,
        body: &Body<'_>,
    ) -> Result<Vec<Val<'b>>> {
        let (b, captures) = (self.b, Captures::new(self, names)?);
        let body = self.lower_body(&captures, [initial, extra], body)?;
        let (count, limit) = (
            self.count(&trips, &body)?,
            trips.limit.unwrap_or_else(|| b.dim_value(i64::MAX.into())),
        );
        // A layer whose shape is known only inside is appended to a list, and stacked afterwards.
        let is_listed = |form: &PartialType| lists || form.ty().is_none();
        let first = initial.iter().zip(&body.carried).map(|(&value, form)| boxed(value, form));
        let empty = body
            .scanned
            .iter()
            .filter(|form| is_listed(form))
            .map(|_| b.scalar(DType::Sequence, 0.0));
        let go = count
            .is_none()
            .then(|| trips.go.into_iter().fold(limit.greater(0.0), |go, given| go & given));
        let carried: Vec<_> = go.into_iter().chain(first).chain(empty).collect();
        let inputs = [&carried[..], &[limit], extra, &captures.values].concat();
        let own = usize::from(go.is_some())..usize::from(go.is_some()) + initial.len();

        let types = [TensorType::new(DType::I64, [])]
            .into_iter()
            .chain(inputs.iter().map(|input| input.ty()));
        let region = b.region(types, |b, inputs| {
            let (number, (state, outer)) = (inputs[0], inputs[1..].split_at(carried.len()));
            let mut outputs =
                b.inline(&body.region, &[&[number], &state[own.clone()], &outer[1..]].concat())?;
            let (listed, stacked): (Vec<_>, Vec<_>) = outputs
                .split_off(1 + own.len())
                .into_iter()
                .zip(&body.scanned)
                .partition(|layer| is_listed(layer.1));
            outputs[0] = outputs[0] & (number + 1.0).less(outer[0]);
            outputs.extend(
                state[own.end..]
                    .iter()
                    .zip(listed)
                    .map(|(list, layer)| list.inserted(number, layer.0)),
            );
            Ok(outputs
                .into_iter()
                .skip(1 - own.start)
                .chain(stacked.into_iter().map(|layer| layer.0))
                .collect())
        })?;
        let (op, count) = match (count, carried.len()) {
            (Some(count), carried) => (Op::Loop { count, carried }, count),
            (None, carried) => {
                let count = self.new_symbol(true);
                (Op::While { count, carried }, count)
            }
        };
        let outputs = b.node(op, &inputs, vec![region.sliced(&region.outputs).into()]);
        b.check()?;

        let (mut listed, mut stacked) = (
            outputs[own.end..carried.len()].iter().copied(),
            outputs[carried.len()..].iter().copied(),
        );
        let scanned = body.scanned.iter().filter_map(|form| match is_listed(form) {
            true if lists => Some(Ok(self.with_item_type(listed.next()?, Some(form.clone())))),
            true => Some(self.stacked(listed.next()?, form, 0, count)),
            false => stacked.next().map(Ok),
        });
        outputs[own.clone()]
            .iter()
            .zip(&body.carried)
            .map(|(&value, form)| self.unboxed(value, form))
            .chain(scanned)
            .collect()
    }

    /// The `count` items of `list`, which have `form`, along a new `axis`.
    pub(super) fn stacked(
        &self,
        list: Val<'b>,
        form: &PartialType,
        axis: usize,
        count: Dim,
    ) -> Result<Val<'b>> {
        let mut shape = self.item_shape(list, self.b.dim_value(Dim::ZERO), form)?;
        shape.insert(axis, count);
        Ok(self.b.op(
            ListOp::Join { axis, keeps: false, ty: TensorType::new(form.dtype, shape) },
            &[list, self.b.filled(DType::I64, &[count], 1.0)],
        ))
    }
}
