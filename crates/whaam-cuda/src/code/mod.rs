//! Writes the source of one kernel together with its arguments.
//!
//! Sizes, strides and addresses are arguments, so a new batch size or length compiles nothing.

pub(crate) mod scalar;

use whaam_compile::bind::View;
use whaam_ir::DType;

use crate::work::{Address, Argument, Launch};

/// The threads of every block, as in the prelude.
pub(crate) const THREADS: usize = 256;

/// An expression for the position along each axis.
pub(crate) type Position = Vec<String>;

/// Adds a line, from format arguments.
macro_rules! put {
    ($code:expr, $($text:tt)+) => {{
        let line = format!($($text)+);
        $code.line(&line)
    }};
}
pub(crate) use put;

#[derive(Default)]
pub(crate) struct Code {
    launch: Launch,
    locals: usize,
}

pub(crate) fn origin(rank: usize) -> Position {
    vec!["0".into(); rank]
}

/// `view` as unsigned integers of its elements' size, which is all that moving them needs to know.
pub(crate) fn as_bits(view: &View) -> View {
    let dtype = [DType::U8, DType::U16, DType::U32, DType::U64][view.dtype.size().ilog2() as usize];
    View { dtype, ..view.clone() }
}

impl Code {
    /// A kernel that calls the device functions in `library`.
    pub fn using(library: &'static str) -> Self {
        Self { launch: Launch { library, ..Launch::default() }, locals: 0 }
    }

    pub fn line(&mut self, line: &str) {
        self.launch.body.extend([line, "\n"]);
    }

    pub fn name(&mut self) -> String {
        self.locals += 1;
        format!("v{}", self.locals)
    }

    /// Declares a variable.
    pub fn local(&mut self, ty: &str, value: impl AsRef<str>) -> String {
        let name = self.name();
        put!(self, "{ty} {name} = {};", value.as_ref());
        name
    }

    fn parameter(&mut self, ty: &str, argument: Argument) -> String {
        let name = format!("a{}", self.launch.arguments.len());
        self.launch.parameters.extend([", ", ty, " ", &name]);
        self.launch.arguments.push(argument);
        name
    }

    pub fn int(&mut self, value: impl TryInto<i32>) -> String {
        let value = value.try_into().inspect_err(|_| self.launch.overflows = true).unwrap_or(0);
        self.parameter("int", Argument::Bits(u64::from(value as u32)))
    }

    pub fn long(&mut self, value: i64) -> String {
        self.parameter("i64", Argument::Bits(value as u64))
    }

    pub fn float(&mut self, value: f64) -> String {
        self.parameter("float", Argument::Bits((value as f32).to_bits().into()))
    }

    /// The first element of `view`, which the kernel only reads.
    pub fn pointer(&mut self, view: &View) -> String {
        let extent: usize =
            view.axes().map(|(len, stride)| len.saturating_sub(1) * stride.unsigned_abs()).sum();
        self.launch.overflows |= extent >= i32::MAX as usize;
        self.parameter(
            &format!("{}*", scalar::type_name(view.dtype)),
            Argument::Address(Address::of(view)),
        )
    }

    /// The first element of `view`, which the kernel writes.
    pub fn target(&mut self, view: &View) -> String {
        self.launch.written.push(view.buffer);
        self.pointer(view)
    }

    /// How many elements from its first the one of `view` at a position is.
    pub fn offset(&mut self, view: &View, at: &[String]) -> String {
        let moves = (0..view.rank()).filter(|&axis| !view.repeats_along(axis) && at[axis] != "0");
        let terms = moves.map(|axis| match view.strides[axis] {
            1 => format!("(int){}", at[axis]),
            stride => format!("(int){} * {}", at[axis], self.int(stride)),
        });
        terms.reduce(|sum, term| format!("{sum} + {term}")).unwrap_or_else(|| "0".into())
    }

    pub fn element(&mut self, view: &View, at: &[String]) -> String {
        format!("{}[{}]", self.pointer(view), self.offset(view, at))
    }

    /// Like [`element`](Self::element), to be assigned to.
    pub fn place(&mut self, view: &View, at: &[String]) -> String {
        format!("{}[{}]", self.target(view), self.offset(view, at))
    }

    /// Sets the positions along `axes`, outermost first, that `index` counts through. Where all
    /// `joinable` views step over two axes with one stride, the inner position covers both.
    pub fn locate(
        &mut self,
        index: &str,
        (shape, axes): (&[usize], &[usize]),
        joinable: &[View],
        at: &mut [String],
    ) {
        let mut runs: Vec<(usize, usize)> = Vec::new();
        for &axis in axes.iter().rev().filter(|&&axis| shape[axis] != 1) {
            let joins = |&(inner, len): &(usize, usize)| {
                !joinable.is_empty()
                    && joinable
                        .iter()
                        .all(|view| view.strides[axis] == view.strides[inner] * len as isize)
            };
            match runs.last_mut().filter(|run| joins(run)) {
                Some(run) => run.1 *= shape[axis],
                None => runs.push((axis, shape[axis])),
            }
        }
        let Some(((outermost, _), inner)) = runs.split_last() else { return };
        let mut rest = index.to_owned();
        for &(axis, len) in inner {
            // Division by multiplication, after Granlund and Montgomery.
            let shift = len.next_power_of_two().ilog2();
            let magic = (((1_u128 << shift) - len as u128) << 32) / len as u128 + 1;
            let magic = self.parameter("unsigned", Argument::Bits(magic as u64));
            let (shift, len) = (self.int(shift), self.int(len));
            let outer = self.local("int", format!("quotient({rest}, {magic}, {shift})"));
            at[axis] = self.local("int", format!("{rest} - {outer} * {len}"));
            rest = outer;
        }
        at[*outermost] = rest;
    }

    /// Gives each of `count` threads its number, and sends the others home.
    pub fn thread(&mut self, count: usize) -> String {
        self.grid([count.div_ceil(THREADS), 1]);
        let own = self.local("unsigned", "blockIdx.x * THREADS + threadIdx.x");
        put!(self, "if ({own} >= {}) return;", self.int(count));
        own
    }

    /// Gives each position along `axes`, outermost first, a thread.
    pub fn thread_at(&mut self, shape: &[usize], axes: &[usize]) -> Position {
        let (own, mut at) =
            (self.thread(axes.iter().map(|&axis| shape[axis]).product()), origin(shape.len()));
        self.locate(&own, (shape, axes), &[], &mut at);
        at
    }

    /// Gives each of `rows` a warp, or if they are long a block. Defines `lane` and `lanes`.
    pub fn row(&mut self, rows: usize, width: usize) -> String {
        let lanes = if width > 1024 { THREADS } else { 32 };
        self.grid([rows.div_ceil(THREADS / lanes), 1]);
        put!(self, "const int lanes = {lanes}, lane = threadIdx.x % lanes;");
        let own = self.local("unsigned", "blockIdx.x * (THREADS / lanes) + threadIdx.x / lanes");
        put!(self, "if ({own} >= {}) return;", self.int(rows));
        own
    }

    pub fn grid(&mut self, blocks: [usize; 2]) {
        self.launch.overflows |= blocks[0] > i32::MAX as usize;
        self.launch.blocks = blocks.map(|count| count as u32);
    }

    pub fn finish(self) -> Launch {
        self.launch
    }
}
