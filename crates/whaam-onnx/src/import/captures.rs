//! Carries the outer names that a subgraph reads into its region.

use std::rc::Rc;

use whaam_ir::{DType, Dim, Op, Region, Result, Tensor, TensorType, Val};

use crate::import::partial_type::PartialType;
use crate::import::scope::{Named, Scope};
use crate::import::static_values::StaticValue;

/// How a name gets inside. What is known without running is made again there, so that it stays known.
enum Capture {
    Absent,
    Constant(Tensor),
    Sizes(Vec<Dim>, TensorType),
    Passed(Option<StaticValue>, PartialType),
}

pub(crate) struct Captures<'g, 'b> {
    scope: &'g Scope<'g, 'b>,
    names: Vec<(&'g str, Capture)>,
    /// The last inputs of the node: those that are passed, and then any random keys.
    pub values: Vec<Val<'b>>,
}

impl<'g, 'b> Captures<'g, 'b> {
    pub fn new(scope: &'g Scope<'g, 'b>, names: impl IntoIterator<Item = &'g str>) -> Result<Self> {
        let mut captures = Self { scope, names: Vec::new(), values: Vec::new() };
        for name in names {
            let capture = match scope.find(name)? {
                Named::Value(value) => match scope.static_value(value) {
                    Some(StaticValue::Constant(tensor)) => Capture::Constant(tensor),
                    Some(StaticValue::Sizes(dims)) => Capture::Sizes(dims, value.ty()),
                    known => {
                        captures.values.push(value);
                        Capture::Passed(known, scope.partial_type(value))
                    }
                },
                _ => Capture::Absent,
            };
            captures.names.push((name, capture));
        }
        captures.values.extend(scope.random_keys);
        Ok(captures)
    }

    /// Builds a region that takes inputs of the `own` types and then the captures.
    pub fn region(
        &self,
        own: Vec<TensorType>,
        body: impl for<'r> FnOnce(Scope<'_, 'r>, &[Val<'r>]) -> Result<Vec<Val<'r>>>,
    ) -> Result<Region> {
        let (count, Scope { context, frame, depth, .. }) = (own.len(), self.scope.nested()?);
        self.scope.b.region(
            own.into_iter().chain(self.values.iter().map(|value| value.ty())),
            |b, inputs| {
                let random_keys = self.scope.random_keys.and(inputs.last().copied());
                let (facts, names) = Default::default();
                // The subgraph itself adds the level.
                let mut scope = Scope {
                    b,
                    context,
                    frame,
                    facts,
                    random_keys,
                    depth: (depth - 1).max(1),
                    names,
                    parent: None,
                };
                let mut passed = inputs[count..].iter().copied();
                for (name, capture) in &self.names {
                    let value = match capture {
                        Capture::Absent => None,
                        Capture::Constant(tensor) => Some(b.constant(tensor.clone())),
                        Capture::Sizes(values, ty) => Some(
                            b.op(Op::Dims { shape: ty.sizes()?, values: values.clone() }, &[])
                                .cast(ty.dtype),
                        ),
                        Capture::Passed(known, form) => passed.next().map(|value| {
                            known.iter().for_each(|known| {
                                scope.facts.borrow_mut().declare(value, known.clone())
                            });
                            scope.with_partial_type(value, form)
                        }),
                    };
                    scope.names.insert(name, value.map_or(Named::Absent, Named::Value));
                }
                let facts = Rc::clone(&scope.facts);
                let outputs = body(scope, &inputs[..count])?.into_iter();
                Ok(outputs.map(|output| facts.borrow().after_effects(output)).collect())
            },
        )
    }
}

/// The type of a value in a region's signature.
pub(crate) fn boxed_type(form: &PartialType) -> TensorType {
    form.ty().unwrap_or(TensorType::new(DType::Sequence, []))
}
