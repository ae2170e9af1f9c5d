//! PrintTensor, an identity that writes its input to standard error whenever the model runs.
//!
//! It may print its gradient too, in the backward pass. A matrix looks like this:
//!
//! ```text
//! title: [[1.00 2.00]
//! [3.00 4.00]]
//! ```

use std::io::Write;
use std::sync::Arc;

use whaam_ir::{DType, HostOp, Op, Result, Tensor, TensorType, Val, ensure};

use crate::import::node::Node;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "PrintTensor" 1 Exact Plain => print_tensor(n)?;
}

fn print_tensor<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    ensure!(x.dtype().is_plain(), Unsupported, "only numbers can be printed");
    let format = Format::of(n)?;
    let gradient_format = Format { title: format!("{}_gradient", format.title), ..format.clone() };
    let prints_gradient = n.flag("print_gradient", true)?;

    let mut op = printing_op(format, x.ty());
    op.gradient = Some(Arc::new(move |[_inputs, _outputs, output_gradients]: [&[Val<'_>]; 3]| {
        let mut gradient = output_gradients[0];
        if prints_gradient {
            let print = printing_op(gradient_format.clone(), gradient.ty());
            gradient = print.apply(gradient.builder, &[gradient]);
        }
        vec![Some(gradient)]
    }));
    let [y, is_printed] = n.b.ops(Op::Host(op), &[x]);
    // The check never fails. It keeps the op in the program even if nothing reads `y`.
    n.scope.require(is_printed, "the tensor was not printed");
    Ok(y)
}

/// An op that prints a tensor of type `ty`. It gives that tensor, and `true`.
fn printing_op(format: Format, ty: TensorType) -> HostOp {
    let run = move |inputs: &[Tensor]| {
        // A closed stream is no reason to stop training.
        _ = writeln!(std::io::stderr(), "{}: {}", format.title, format.text(&inputs[0]));
        Ok(vec![inputs[0].clone(), Tensor::new(&[true], &[])?])
    };
    HostOp {
        name: "PrintTensor".into(),
        outputs: vec![ty, TensorType::new(DType::Bool, [])],
        run: Arc::new(run),
        direct: None,
        collective: None,
        gradient: None,
    }
}

/// How a tensor is written.
#[derive(Clone)]
struct Format {
    title: String,
    /// A tensor with more elements than this is shortened. 0 means that none is.
    summary_threshold: usize,
    /// How many items a shortened axis shows at each end.
    edge_items: usize,
    /// How many digits follow a float's point.
    digits: usize,
    is_scientific: bool,
    separator: char,
    open_bracket: char,
    close_bracket: char,
}

impl Format {
    fn of(n: &Node<'_, '_>) -> Result<Self> {
        /// The code of the scientific notation in Poplar's `FloatFormat`.
        const SCIENTIFIC: i64 = 2;
        const MAX_DIGITS: usize = 64;

        // Lines are never wrapped.
        n.ignore(&["maxLineWidth"]);
        let size = |name, default| n.int(name, default).map(|value| value.max(0) as usize);
        let character =
            |name, default: u8| n.int(name, default.into()).map(|code| char::from(code as u8));
        let title = n.string("title")?.unwrap_or_default();
        Ok(Self {
            title: if title.is_empty() { n.proto.operand(0).into() } else { title },
            summary_threshold: size("summariseThreshold", 1000)?,
            edge_items: size("edgeItems", 3)?,
            digits: size("digits", 8)?.min(MAX_DIGITS),
            is_scientific: n.int("floatFormat", 0)? == SCIENTIFIC,
            separator: character("separator", b' ')?,
            open_bracket: character("openBracket", b'[')?,
            close_bracket: character("closeBracket", b']')?,
        })
    }

    fn text(&self, tensor: &Tensor) -> String {
        if tensor.count() == 0 {
            return String::new();
        }
        let mut format = self.clone();
        if self.summary_threshold == 0 || tensor.count() <= self.summary_threshold {
            format.edge_items = usize::MAX;
        }
        if !tensor.dtype().is_float() {
            format.digits = 0;
        }
        format.nested(tensor.shape(), &tensor.floats())
    }

    /// The tensor of `shape` that `values` start with.
    fn nested(&self, shape: &[usize], values: &[f64]) -> String {
        let Some((&len, item_shape)) = shape.split_first() else { return self.number(values[0]) };
        let item_size: usize = item_shape.iter().product();
        let mut items = Vec::new();
        for index in 0..len {
            if index < self.edge_items || len - index <= self.edge_items {
                items.push(self.nested(item_shape, &values[index * item_size..]));
            } else if index == self.edge_items {
                items.push("...".into());
            }
        }

        let mut separator = self.separator.to_string();
        if !item_shape.is_empty() {
            separator.push('\n');
        }
        format!("{}{}{}", self.open_bracket, items.join(&separator), self.close_bracket)
    }

    fn number(&self, value: f64) -> String {
        let digits = self.digits;
        if self.is_scientific && digits > 0 {
            format!("{value:.digits$e}")
        } else {
            format!("{value:.digits$}")
        }
    }
}
