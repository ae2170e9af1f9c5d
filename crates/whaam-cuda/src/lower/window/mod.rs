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
//! element of its result and gathers from the other side, so no two threads write to one place. In
//! every view the spatial axes come last.

pub(super) mod conv;
mod depthwise;
pub(super) mod patches;
pub(super) mod pool;

use whaam_compile::bind::View;
use whaam_ir::{Result, Window, WindowAxis};

use crate::codegen::{Code, Position, cuda};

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

    /// A kernel that sets each element of `target` to its `addend`, plus a `term` for each tap that
    /// is inside.
    fn sum_kernel(
        &self,
        target: &View,
        addend: Option<&View>,
        term: &dyn Fn(&mut Code, &Tap) -> String,
    ) -> Code {
        let mut code = Code::default();
        let position = code.thread_per_position(&target.shape, &target.order());
        let start = match addend {
            Some(addend) => code.element(addend, &position),
            None => "0".into(),
        };
        cuda!(code, "float total = {start};");
        self.for_each(&mut code, &position, &|code, tap| {
            cuda!(code, "if ({}) total += {};", tap.is_inside, term(code, tap));
        });
        let result = code.element_mut(target, &position);
        cuda!(code, "{result} = total;");
        code
    }
}
