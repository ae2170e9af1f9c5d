//! Carries the outer values that a subgraph reads into its region.
//!
//! The body of an ONNX If or Loop may read any name of the graphs around it. A region of the IR
//! sees only its own inputs, so each such capture becomes one more input of the node.

use std::rc::Rc;

use whaam_ir::{DType, Dim, Op, Region, Result, Tensor, TensorType, Val};

use crate::import::partial_type::PartialType;
use crate::import::scope::{Named, Scope};
use crate::import::static_values::StaticValue;

/// How one name gets inside. A value that is known without running is made again there, so that
/// shapes can still be computed from it.
enum Capture {
    Absent,
    Constant(Tensor),
    Sizes {
        dims: Vec<Dim>,
        ty: TensorType,
    },
    /// It is an input of the region, of which this much is known.
    Passed {
        known: Option<StaticValue>,
        ty: PartialType,
    },
}

/// What the subgraphs of one node read from outside.
pub(crate) struct Captures<'g, 'b> {
    scope: &'g Scope<'g, 'b>,
    captures: Vec<(&'g str, Capture)>,
    /// The last inputs of the node: the captures that are passed, and then any random keys.
    pub values: Vec<Val<'b>>,
}

impl<'g, 'b> Captures<'g, 'b> {
    /// Captures what `names` stand for in `scope`.
    pub fn new(scope: &'g Scope<'g, 'b>, names: impl IntoIterator<Item = &'g str>) -> Result<Self> {
        let mut all = Self { scope, captures: Vec::new(), values: Vec::new() };
        for name in names {
            let capture = all.capture(name)?;
            all.captures.push((name, capture));
        }
        all.values.extend(scope.random_keys);
        Ok(all)
    }

    fn capture(&mut self, name: &str) -> Result<Capture> {
        let Some(value) = self.scope.find(name)?.value() else { return Ok(Capture::Absent) };
        Ok(match self.scope.static_value(value) {
            Some(StaticValue::Constant(tensor)) => Capture::Constant(tensor),
            Some(StaticValue::Sizes(dims)) => Capture::Sizes { dims, ty: value.ty() },
            known => {
                self.values.push(value);
                Capture::Passed { known, ty: self.scope.partial_type(value) }
            }
        })
    }

    /// Builds a region that takes inputs of the `leading` types and then the captures. `body` gets
    /// a scope in which the captured names are defined, and the leading inputs.
    pub fn region(
        &self,
        leading: Vec<TensorType>,
        body: impl for<'r> FnOnce(Scope<'_, 'r>, &[Val<'r>]) -> Result<Vec<Val<'r>>>,
    ) -> Result<Region> {
        self.scope.check_nesting()?;
        let leading_count = leading.len();
        let mut input_types = leading;
        input_types.extend(self.values.iter().map(|value| value.ty()));

        self.scope.b.region(input_types, |builder, inputs| {
            let (leading, passed) = inputs.split_at(leading_count);
            let mut scope = Scope::new(builder, self.scope.context, self.scope.frame);
            self.define_in(&mut scope, passed)?;

            let facts = Rc::clone(&scope.facts);
            let mut outputs = body(scope, leading)?;
            for output in &mut outputs {
                *output = facts.borrow().after_effects(*output);
            }
            Ok(outputs)
        })
    }

    /// Prepares the scope of a region, whose inputs `passed` stand for [`values`](Self::values).
    fn define_in<'r>(&self, scope: &mut Scope<'g, 'r>, passed: &[Val<'r>]) -> Result<()> {
        // Calling the subgraph adds its level. This scope must only not pass for the main graph's.
        scope.depth = self.scope.depth.max(1);
        if self.scope.random_keys.is_some() {
            scope.random_keys = passed.last().copied();
        }

        let mut next_passed = 0;
        for (name, capture) in &self.captures {
            let named = match capture {
                Capture::Absent => Named::Absent,
                Capture::Constant(tensor) => Named::Value(scope.b.constant(tensor.clone())),
                Capture::Sizes { dims, ty } => {
                    let op = Op::Dims { shape: ty.sizes()?, values: dims.clone() };
                    Named::Value(scope.b.op(op, &[]).cast(ty.dtype))
                }
                Capture::Passed { known, ty } => {
                    let value = passed[next_passed];
                    next_passed += 1;
                    if let Some(known) = known {
                        scope.facts.borrow_mut().declare(value, known.clone());
                    }
                    Named::Value(scope.with_partial_type(value, ty))
                }
            };
            scope.names.insert(name, named);
        }
        Ok(())
    }
}

/// The type of a value after [`boxed`](super::partial_type::boxed), as a region's signature has it.
pub(crate) fn boxed_type(partial: &PartialType) -> TensorType {
    partial.ty().unwrap_or(TensorType::new(DType::Sequence, []))
}
