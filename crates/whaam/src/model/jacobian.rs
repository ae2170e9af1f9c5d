//! [`jacobian`], which gives a model each example's Jacobian as a further output.
//!
//! A backward pass gives one row of a Jacobian, so the new node is a loop around one. How many
//! passes it takes depends on whether the graph shows that examples do not mix: see [`Passes`].

use std::sync::Arc;

use whaam_edit::Editor;
use whaam_ir::{
    Bindings, Builder, Dim, Graph, TensorType, Val, ValueId, bail, element_count, ensure,
};
use whaam_train::{LossKind, backpropagate};

use crate::model::grad::{Differentiable, add_loss};
use crate::{Grad, Model, Result};

/// `model` with an output `jacobian/x` for each tensor `x` that `gradients` names.
///
/// For an output of `[n, 3]` and an input of `[n, 2]` it is `[n, 3, 2]`: how each example's output
/// changes with its own input. For a parameter of `[4, 5]` it is `[n, 3, 4, 5]`. A loss is taken on
/// each example alone, so it gives `[n, 4, 5]`, and adds its labels as an input.
///
/// The result is saved in standard ops, as that of [`grad`](crate::grad) is.
pub fn jacobian(model: &Model, gradients: &Grad) -> Result<Model> {
    ensure!(gradients.cotangent.is_none(), Options, "a Jacobian takes no cotangent");
    let Differentiable { model, loss } = Differentiable::new(model, gradients)?;
    let wrt = &gradients.wrt;
    let program = model.import(&[std::slice::from_ref(&loss.output), wrt].concat())?;
    let values = &program.entries[0].outputs;
    for (name, &value) in std::iter::once(&loss.output).chain(wrt).zip(values) {
        let ty = program.graph.ty(value);
        ensure!(ty.dtype.is_float(), Options, "only floats have gradients, and '{name}' is {ty}");
    }

    let y_type = program.graph.ty(values[0]);
    let Some((&batch, y_row)) = y_type.shape.split_first() else {
        bail!(Options, "'{}' is one number for all examples; grad takes that", loss.output);
    };
    let is_loss = loss.kind != LossKind::Sum;
    ensure!(
        !is_loss || batch.is_symbol() || batch == Dim::ONE,
        Unsupported,
        "a loss cannot be taken on each example alone, since '{}' has {batch} of them",
        loss.output
    );
    let independent = whaam_compile::per_example_values(&program, batch);

    let mut editor = Editor::new(model.document.clone());
    let y = if is_loss { add_loss(&mut editor, &loss, y_type)? } else { loss.output.clone() };
    for (name, &x) in wrt.iter().zip(&values[1..]) {
        let x_type = program.graph.ty(x);
        let sources = editor.sources_of(name)?;
        let follows_inputs = program.feeds.iter().any(|feed| sources.contains(feed.name.as_str()));
        let x_has_examples = follows_inputs && x_type.shape.first() == Some(&batch);

        let are_apart = independent.contains(&values[0]);
        let passes = if is_loss || (are_apart && !x_has_examples && batch.is_symbol()) {
            Passes::EachAlone
        } else if are_apart && independent.contains(&x) {
            Passes::AllAtOnce
        } else {
            Passes::EachInBatch
        };
        let mut shape = vec![batch];
        if !is_loss {
            shape.extend(y_row);
        }
        shape.extend(&x_type.shape[usize::from(x_has_examples)..]);

        let ty = x_type.with_shape(shape);
        let rows = Rows { passes, x_has_examples, ty: ty.clone() };
        let output = editor.jacobian(&y, name, Arc::new(move |operands| rows.build(operands)));
        editor.output(&output, &ty);
    }
    Ok(model.with_gradients(editor.document))
}

/// Which backward passes give the rows, for `n` examples that each have `m` outputs.
#[derive(Clone, Copy, PartialEq)]
enum Passes {
    /// `m` over the batch. Examples do not mix, so each pass serves all of them.
    AllAtOnce,
    /// `n * m` over a single example, for a weight, whose gradient would sum over a batch.
    EachAlone,
    /// `n * m` over the batch, which is right for any model.
    EachInBatch,
}

/// How to build one Jacobian.
struct Rows {
    passes: Passes,
    x_has_examples: bool,
    /// That of the result.
    ty: TensorType,
}

impl Rows {
    fn build<'b>(&self, operands: &[Val<'b>]) -> Result<Val<'b>> {
        let &[y, x] = operands else { bail!(Internal, "a Jacobian has two operands") };
        let batch = self.ty.shape[0];
        let width = element_count(y.shape().get(1..).unwrap_or_default());
        let is_alone = self.passes == Passes::EachAlone;
        let mut pass = BackwardPass::of(y, x, is_alone)?;
        if is_alone && batch.is_symbol() {
            let mut one_example = Bindings::default();
            one_example.bind(batch, 1);
            pass.graph = pass.graph.bound(&mut one_example)?;
        }

        let count = if self.passes == Passes::AllAtOnce { width } else { batch * width };
        let stacked = y.builder.repeat(count, &[], &pass.captures, |number, _, captures| {
            Ok(vec![self.row(&pass.graph, width, number, captures)?])
        })?[0];
        let rows = if self.passes == Passes::AllAtOnce { stacked.move_axis(0, 1) } else { stacked };
        Ok(rows.reshape(&self.ty.shape))
    }

    /// The result of the pass with this `number`, for examples that have `width` outputs.
    fn row<'r>(
        &self,
        pass: &Graph,
        width: Dim,
        number: Val<'r>,
        captures: &[Val<'r>],
    ) -> Result<Val<'r>> {
        let b = number.builder;
        let example = number / width;
        let seed_type = pass.ty(pass.inputs[0]);
        let is_chosen = match self.passes {
            Passes::AllAtOnce => b.iota(width).equal(number).reshape(&seed_type.shape[1..]),
            Passes::EachAlone => {
                b.iota(width).equal(number - example * width).reshape(&seed_type.shape)
            }
            Passes::EachInBatch => {
                b.iota(element_count(&seed_type.shape)).equal(number).reshape(&seed_type.shape)
            }
        };

        let mut arguments = vec![is_chosen.cast(seed_type.dtype).broadcast(&seed_type.shape)];
        for (&capture, &input) in captures.iter().zip(&pass.inputs[1..]) {
            // Those that hold the examples are the ones whose shape a batch of one has changed.
            let is_whole = capture.shape() == pass.ty(input).shape;
            arguments.push(if is_whole {
                capture
            } else {
                capture.gather(0, example).unsqueeze(0)
            });
        }
        let gradient = b.inline(pass, &arguments)?[0];
        let has_other_examples = self.passes == Passes::EachInBatch && self.x_has_examples;
        Ok(if has_other_examples { gradient.gather(0, example) } else { gradient })
    }
}

/// A graph from a gradient for `y`, its first input, to the gradient for `x`.
struct BackwardPass<'b> {
    graph: Graph,
    /// What its other inputs take.
    captures: Vec<Val<'b>>,
}

impl<'b> BackwardPass<'b> {
    /// With `repeats_forward` it starts from the model's inputs. Else it reads the forward results.
    fn of(y: Val<'b>, x: Val<'b>, repeats_forward: bool) -> Result<Self> {
        let forward = y.builder.graph().clone();
        let first_node = if repeats_forward { 0 } else { forward.nodes().len() };
        let copy = Builder::extending(forward);
        let seed = copy.input(y.ty());
        let found = backpropagate(&copy, &[(copy.val(y.id), seed)], &[copy.val(x.id)])?;
        let gradient = found[0].unwrap_or_else(|| copy.val(x.id).zeros_like()).id;
        let graph = copy.finish(&[])?;

        let is_needed = graph.needed(&[gradient]);
        let mut order = Vec::new();
        let mut captured: Vec<ValueId> = vec![gradient];
        for (position, node) in graph.nodes().iter().enumerate().skip(first_node) {
            if node.outputs.iter().any(|output| is_needed[output.index()]) {
                order.push(position);
                captured.extend(&node.inputs);
            }
        }
        captured.retain(|&value| {
            value != seed.id && graph.producer_index(value).is_none_or(|node| node < first_node)
        });
        captured.sort_unstable();
        captured.dedup();

        let inputs = [&[seed.id], &captured[..]].concat();
        let captures = captured.iter().map(|&value| y.builder.val(value)).collect();
        Ok(Self { graph: graph.extract(&inputs, &order, &[gradient]), captures })
    }
}
