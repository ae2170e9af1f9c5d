//! Ops that slide a window over an image: convolutions, max pools, and Unfold and Fold.
//!
//! A *tap* is one place within the window. Along each spatial axis, it links a position of the input
//! with one of the output:
//!
//! ```text
//! input = output * stride + tap * dilation - padding
//! ```
//!
//! This file writes the code that follows those links, in either direction. Each thread owns one
//! vector of its result's channels and gathers from the other side, so no two threads write to one
//! place. In every view the spatial axes come last, and any may hold f32 or bf16.

pub(super) mod conv;
mod depthwise;
pub(super) mod epilogue;
mod library;
pub(super) mod patches;
pub(super) mod pool;
mod unfolding;

use std::ops::RangeInclusive;

use whaam_compile::bind::View;
use whaam_ir::{DType, Result, Window, WindowAxis};

pub(super) use self::depthwise::Depthwise;
use super::Binder;
use crate::codegen::{Code, Position, Vectors, cuda, scalar};

/// Which way a thread follows the taps.
#[derive(Clone, Copy)]
enum Direction {
    /// From its position in the output, as in a forward pass.
    ToInput,
    /// From its position in the input, as for the input's gradient.
    ToOutput,
}

/// A window, and the tensor that its taps lead into.
struct Taps<'a> {
    window: &'a Window,
    direction: Direction,
    /// The shape of that tensor.
    source_shape: &'a [usize],
    /// The padding before each spatial axis.
    paddings: Vec<i64>,
}

/// Where one tap leads, as CUDA expressions.
struct Tap {
    /// Its place in the window.
    in_window: Position,
    /// The position that it links to. The axes before the spatial ones are the thread's.
    in_source: Position,
    /// Whether that position exists. It does not if it is in the padding or, towards the output, if
    /// the stride skips the window that would have this tap here.
    is_inside: String,
}

impl<'a> Taps<'a> {
    fn new(window: &'a Window, direction: Direction, source_shape: &'a [usize]) -> Result<Self> {
        let paddings = window.iter().map(|axis| axis.pads.before.bound()).collect::<Result<_>>()?;
        Ok(Self { window, direction, source_shape, paddings })
    }

    /// Writes the code that follows the tap at `in_window` from the thread's `position`.
    fn follow(&self, code: &mut Code, in_window: Position, position: &[String]) -> Tap {
        let leading_axes = self.source_shape.len() - self.window.len();
        let spatial_position = &position[position.len() - self.window.len()..];
        let mut in_source = position[..leading_axes].to_vec();
        let mut conditions = vec!["true".to_owned()];

        for (axis, WindowAxis { stride, dilation, .. }) in self.window.iter().enumerate() {
            let index = &spatial_position[axis];
            let tap = &in_window[axis];
            // `pass_int` makes a number an argument of the kernel, and gives its name in the code.
            let padding = code.pass_int(self.paddings[axis]);
            let linked = match self.direction {
                Direction::ToInput => {
                    format!("(int){index} * {stride} + (int){tap} * {dilation} - {padding}")
                }
                Direction::ToOutput => {
                    let window_start =
                        format!("(int){index} + {padding} - (int){tap} * {dilation}");
                    let window_start = code.declare("int", &window_start);
                    conditions.push(format!("{window_start} % {stride} == 0"));
                    format!("{window_start} / {stride}")
                }
            };
            // Being unsigned, a negative index is too large, so one comparison tests both ends.
            let linked = code.declare("unsigned", &linked);
            let len = code.pass_int(self.source_shape[leading_axes + axis]);
            conditions.push(format!("{linked} < {len}"));
            in_source.push(linked);
        }
        let is_inside = code.declare("bool", &conditions.join(" && "));
        Tap { in_window, in_source, is_inside }
    }

    /// Writes a loop over all taps from the thread's `position`, with the code that `body` writes
    /// inside it. There the variable `tap` counts them in row-major order.
    fn for_each(&self, code: &mut Code, position: &[String], body: &dyn Fn(&mut Code, &Tap)) {
        let mut in_window = Vec::new();
        let mut tap_number = "0".to_owned();
        for WindowAxis { size, .. } in self.window.iter() {
            let index = code.fresh_name();
            cuda!(code, "for (int {index} = 0; {index} < {size}; {index}++)");
            tap_number = format!("({tap_number} * {size} + {index})");
            in_window.push(index);
        }
        cuda!(code, "{{\nconst int tap = {tap_number};");
        let tap = self.follow(code, in_window, position);
        body(code, &tap);
        code.append("}");
    }

    /// Like [`for_each`](Self::for_each) for only the taps that are inside, with `body` for each element
    /// of the thread's vector.
    fn for_each_inside(
        &self,
        code: &mut Code,
        position: &[String],
        vectors: Vectors,
        body: &dyn Fn(&mut Code, &Tap),
    ) {
        self.for_each(code, position, &|code, tap| {
            cuda!(code, "if ({}) {{", tap.is_inside);
            code.for_each_element(vectors, |code| body(code, tap));
            code.append("}");
        });
    }

    /// The kernel of `sum`. For each tap that is inside, `add_term` gets the expression for the total so
    /// far, and gives that for the new one.
    fn sum_kernel(
        &self,
        sum: &Sum<'_>,
        add_term: &dyn Fn(&mut Code, &Tap, &str) -> String,
    ) -> Code {
        let Sum { target, vectors, .. } = *sum;
        let mut code = Code::default();
        let position = thread_per_vector(&mut code, &target.shape, &target.order(), vectors);
        let total = format!("{}.at[in_vector]", code.declare_vector(vectors, DType::F32));
        code.for_each_element(vectors, |code| {
            let start = match sum.addend {
                Some(addend) => float_at(code, addend, &position),
                None => "0".into(),
            };
            cuda!(code, "{total} = {start};");
        });
        self.for_each_inside(&mut code, &position, vectors, &|code, tap| {
            cuda!(code, "{total} = {};", add_term(code, tap, &total));
        });

        let mut result = total;
        if let Some(bounds) = &sum.bounds {
            let low = code.pass_float(*bounds.start());
            let high = code.pass_float(*bounds.end());
            result = format!("smaller(larger({result}, {low}), {high})");
        }
        store_floats(&mut code, vectors, target, &position, &result);
        code
    }
}

/// A sum over taps for each element of `target`.
struct Sum<'a> {
    target: &'a View,
    vectors: Vectors,
    /// What it starts from.
    addend: Option<&'a View>,
    /// What it is clamped to at the end.
    bounds: Option<RangeInclusive<f64>>,
}

/// Vectors for a thread that owns a position of `owned` and also touches `other`. They run along the
/// channels, which is the contiguous one of the axes before the spatial ones.
fn channel_vectors(binder: &Binder<'_>, window: &Window, owned: &View, other: &View) -> Vectors {
    let leading_axes = owned.rank().min(other.rank()) - window.len();
    let is_contiguous = |&axis: &usize| owned.strides[axis] == 1 && owned.shape[axis] > 1;
    let Some(axis) = (1..leading_axes).find(is_contiguous) else {
        return Vectors { axis: 1, len: 1 };
    };
    let views = [owned.clone(), other.clone()];
    Vectors::along(axis, owned.shape[axis], &views, binder.options.wide_loads)
}

/// Like [`Code::thread_per_position`], with a thread for each vector.
fn thread_per_vector(
    code: &mut Code,
    shape: &[usize],
    axes: &[usize],
    vectors: Vectors,
) -> Position {
    let mut vector_counts = shape.to_vec();
    vector_counts[vectors.axis] /= vectors.len;
    let mut position = code.thread_per_position(&vector_counts, axes);
    let first = format!("{} * {}", position[vectors.axis], vectors.len);
    position[vectors.axis] = code.declare("int", &first);
    position
}

/// An expression that reads the element of `view` at `position` as a float.
fn float_at(code: &mut Code, view: &View, position: &[String]) -> String {
    scalar::convert(&code.element(view, position), view.dtype, DType::F32)
}

/// Writes a vector to `target`. `value` is the expression for its element `in_vector`, as a float.
fn store_floats(
    code: &mut Code,
    vectors: Vectors,
    target: &View,
    position: &[String],
    value: &str,
) {
    let stored = code.declare_vector(vectors, target.dtype);
    code.for_each_element(vectors, |code| {
        cuda!(
            code,
            "{stored}.at[in_vector] = {};",
            scalar::convert(value, DType::F32, target.dtype)
        );
    });
    code.store_vector(vectors, target, position, &stored);
}
