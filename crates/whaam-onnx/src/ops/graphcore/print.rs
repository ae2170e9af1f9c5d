//! PrintTensor, which writes to standard error.

use std::io::Write;
use std::sync::Arc;

use whaam_ir::{DType, HostOp, Op, Result, Tensor, TensorType, Val};

use crate::import::node::Node;

operators! { n:
    "PrintTensor" 1 Exact Plain => print(n)?;
}

#[derive(Clone)]
struct Format {
    title: String,
    /// Beyond this many elements, only so many are shown at each end of an axis.
    summary: (usize, usize),
    digits: usize,
    is_scientific: bool,
    /// The separator and the two brackets.
    marks: [char; 3],
}

impl Format {
    fn nested(&self, shape: &[usize], values: &[f64], edge: usize, digits: usize) -> String {
        let ([separator, open, close], Some((&len, inner))) = (self.marks, shape.split_first())
        else {
            let value = values[0];
            return if self.is_scientific && digits > 0 {
                format!("{value:.digits$e}")
            } else {
                format!("{value:.digits$}")
            };
        };
        let size: usize = inner.iter().product();
        let item = |at: usize| match at {
            _ if at < edge || len - at <= edge => {
                Some(self.nested(inner, &values[at * size..], edge, digits))
            }
            _ => (at == edge).then(|| "...".into()),
        };
        let between =
            if inner.is_empty() { separator.to_string() } else { format!("{separator}\n") };
        format!("{open}{}{close}", (0..len).filter_map(item).collect::<Vec<_>>().join(&between))
    }

    /// Gives the tensor, and a truth value that stands for having printed it.
    fn op(self, ty: TensorType) -> HostOp {
        let run = move |inputs: &[Tensor]| {
            let (x, (threshold, edge)) = (&inputs[0], self.summary);
            let edge = if threshold > 0 && x.count() > threshold { edge } else { usize::MAX };
            let digits = if x.dtype().is_float() { self.digits } else { 0 };
            let text = if x.count() == 0 {
                String::new()
            } else {
                self.nested(x.shape(), &x.floats(), edge, digits)
            };
            // A closed stream is no reason to stop training.
            _ = writeln!(std::io::stderr(), "{}: {text}", self.title);
            Ok(vec![x.clone(), Tensor::new(&[true], &[])?])
        };
        let outputs = vec![ty, TensorType::new(DType::Bool, [])];
        HostOp {
            name: "PrintTensor".into(),
            outputs,
            run: Arc::new(run),
            direct: None,
            collective: None,
            gradient: None,
        }
    }
}

fn print<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    n.ignore(&["maxLineWidth"]);
    let x = n.input(0)?;
    whaam_ir::ensure!(x.dtype().is_plain(), Unsupported, "only numbers can be printed");
    let size = |name, default| n.int(name, default).map(|value| value.max(0) as usize);
    let mark = |name, default: u8| n.int(name, default.into()).map(|code| char::from(code as u8));
    let format = Format {
        title: n
            .string("title")?
            .filter(|own| !own.is_empty())
            .unwrap_or(n.proto.operand(0).into()),
        summary: (size("summariseThreshold", 1000)?, size("edgeItems", 3)?),
        digits: size("digits", 8)?.min(64),
        is_scientific: n.int("floatFormat", 0)? == 2,
        marks: [mark("separator", b' ')?, mark("openBracket", b'[')?, mark("closeBracket", b']')?],
    };
    let of_gradient = Format { title: format!("{}_gradient", format.title), ..format.clone() };
    let prints_gradient = n.flag("print_gradient", true)?;
    let mut op = format.op(x.ty());
    op.gradient = Some(Arc::new(move |[_, _, incoming]: [&[Val<'_>]; 3]| {
        let g = incoming[0];
        vec![Some(if prints_gradient {
            of_gradient.clone().op(g.ty()).apply(g.builder, &[g])
        } else {
            g
        })]
    }));
    let [y, is_printed] = n.b.ops(Op::Host(op), &[x]);
    n.scope.require(is_printed, "the tensor was not printed");
    Ok(y)
}
