//! Writes the CUDA source of one kernel, together with the arguments that it is launched with.
//!
//! Sizes, strides and addresses are arguments and not literals, so a new batch size or sequence
//! length gives the same source and compiles nothing. Most methods of [`Code`] therefore do two
//! things: they add a parameter and its value, and they return CUDA text that uses the parameter.
//! A kernel that negates a tensor is written like this:
//!
//! ```text
//! let mut code = Code::default();
//! let position = code.thread_per_position(&x.shape, &x.order());
//! let source = code.element(&x, &position);          // "a4[(int)v1]"
//! let target = code.element_mut(&y, &position);      // "a5[(int)v1]"
//! cuda!(code, "{target} = -{source};");
//! ```

pub(crate) mod matrices;
pub(crate) mod scalar;
mod threads;
mod vectors;

use whaam_compile::bind::View;
use whaam_ir::DType;

pub(crate) use self::threads::innermost_vectors;
use self::vectors::ElementLoop;
pub(crate) use self::vectors::Vectors;
use crate::plan::{Access, Address, Argument, Launch};

/// The number of threads in every block. `prelude.cu` has the same constant.
pub(crate) const THREADS: usize = 256;
/// The number of threads that run in lockstep. `prelude.cu` has the same constant.
pub(crate) const WARP_SIZE: usize = 32;

/// A position in a tensor: one CUDA expression for the index along each axis.
pub(crate) type Position = Vec<String>;

/// Adds statements to a kernel's body. It takes a [`Code`], and then what `format!` takes.
macro_rules! cuda {
    ($code:expr, $($template:tt)+) => {{
        let statements = format!($($template)+);
        $code.append(&statements)
    }};
}
pub(crate) use cuda;

/// A kernel that is being written.
#[derive(Default)]
pub(crate) struct Code {
    launch: Launch,
    variable_count: usize,
    element_loop: Option<ElementLoop>,
}

/// The position of a tensor's first element.
pub(crate) fn origin(rank: usize) -> Position {
    vec!["0".into(); rank]
}

/// `view` as unsigned integers of the same size. Kernels that only move elements use this, so that
/// all types of one size share a kernel.
pub(crate) fn as_bits(view: &View) -> View {
    let dtype = match view.dtype.size() {
        1 => DType::U8,
        2 => DType::U16,
        4 => DType::U32,
        8 => DType::U64,
        size => unreachable!("no element on the device has {size} bytes"),
    };
    View { dtype, ..view.clone() }
}

impl Code {
    /// A kernel that may call the device functions in `library`, the text of a file in `kernels`.
    pub fn with_library(library: &'static str) -> Self {
        Self { launch: Launch { library, ..Launch::default() }, ..Self::default() }
    }

    /// Adds lines to the body, without the indentation that they have in the Rust source.
    pub fn append(&mut self, statements: &str) {
        for line in statements.lines() {
            self.launch.body.push_str(line.trim_start());
            self.launch.body.push('\n');
        }
    }

    /// A name that no other variable of the kernel has.
    pub fn fresh_name(&mut self) -> String {
        self.variable_count += 1;
        format!("v{}", self.variable_count)
    }

    /// Declares a variable of the C type `ty`, and returns its name.
    pub fn declare(&mut self, ty: &str, value: &str) -> String {
        let name = self.fresh_name();
        cuda!(self, "{ty} {name} = {value};");
        name
    }

    /// Adds a parameter of the C type `ty` whose value is `argument`, and returns its name.
    fn parameter(&mut self, ty: &str, argument: Argument) -> String {
        let name = format!("a{}", self.launch.arguments.len());
        self.launch.parameters.extend([", ", ty, " ", &name]);
        self.launch.arguments.push(argument);
        name
    }

    /// Passes an `int`. A value that does not fit marks the launch, and its plan is then refused.
    pub fn pass_int(&mut self, value: impl TryInto<i32>) -> String {
        let value = value.try_into().ok();
        self.launch.overflows |= value.is_none();
        let bits = value.unwrap_or(0) as u32;
        self.parameter("int", Argument::Bits(bits.into()))
    }

    /// Passes an `i64`.
    pub fn pass_i64(&mut self, value: i64) -> String {
        self.parameter("i64", Argument::Bits(value as u64))
    }

    /// Passes a `float`.
    pub fn pass_float(&mut self, value: f64) -> String {
        let bits = (value as f32).to_bits();
        self.parameter("float", Argument::Bits(bits.into()))
    }

    /// Passes a pointer to the first element of `view`, which the kernel only reads.
    pub fn pointer(&mut self, view: &View) -> String {
        self.pointer_for(view, Access::read(view))
    }

    /// Passes a pointer to the first element of `view`, which the kernel writes.
    pub fn pointer_mut(&mut self, view: &View) -> String {
        self.pointer_for(view, Access::write(view))
    }

    /// Passes a pointer to the first element of `view`, for a kernel that touches only a part of it.
    pub fn pointer_for(&mut self, view: &View, access: Access) -> String {
        self.note_access(access);

        // Kernels compute offsets in `int`.
        let mut farthest_offset = 0;
        for (len, stride) in view.shape.iter().zip(&view.strides) {
            farthest_offset += len.saturating_sub(1) * stride.unsigned_abs();
        }
        self.launch.overflows |= farthest_offset >= i32::MAX as usize;

        let ty = format!("{}*", scalar::type_name(view.dtype));
        self.parameter(&ty, Argument::Address(Address::of(view)))
    }

    /// Says that the kernel touches at most `bytes` of `view`, in places that the data decides.
    pub fn limit_accesses(&mut self, view: &View, bytes: usize) {
        for access in &mut self.launch.accesses {
            if access.start == Address::of(view) && access.bytes > bytes {
                *access = Access { bytes, is_dense: false, ..*access };
            }
        }
    }

    /// Records traffic, such as the reads through a pointer that is also written.
    pub fn note_access(&mut self, access: Access) {
        if !self.launch.accesses.contains(&access) {
            self.launch.accesses.push(access);
        }
    }

    /// An expression for how many elements lie between the first of `view` and the one at `position`.
    pub fn offset(&mut self, view: &View, position: &[String]) -> String {
        let mut terms = Vec::new();
        for (axis, &stride) in view.strides.iter().enumerate() {
            if view.repeats_along(axis) || position[axis] == "0" {
                continue;
            }
            // An index may be unsigned, and a stride negative.
            let index = format!("(int){}", position[axis]);
            if stride == 1 {
                terms.push(index);
            } else {
                terms.push(format!("{index} * {}", self.pass_int(stride)));
            }
        }
        if terms.is_empty() { "0".into() } else { terms.join(" + ") }
    }

    /// An expression that reads the element of `view` at `position`.
    pub fn element(&mut self, view: &View, position: &[String]) -> String {
        if let Some(element) = self.element_of_vector(view, position) {
            return element;
        }
        format!("{}[{}]", self.pointer(view), self.offset(view, position))
    }

    /// An expression for the element of `view` at `position`, which may be assigned to.
    pub fn element_mut(&mut self, view: &View, position: &[String]) -> String {
        format!("{}[{}]", self.pointer_mut(view), self.offset(view, position))
    }

    /// Lets the kernel wait, and run in one launch with others of the same code. It must not report a
    /// failure, and only its body may use `blockIdx` and `gridDim`.
    pub fn allow_shared_launch(&mut self) {
        self.launch.may_be_shared = true;
    }

    /// The finished kernel.
    pub fn finish(self) -> Launch {
        self.launch
    }
}
