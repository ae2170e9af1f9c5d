//! Spreads a kernel's work over threads: sets the size of the grid, and writes the code with which
//! each thread finds its position in a tensor.

use whaam_compile::bind::View;

use super::{Code, Position, THREADS, Vectors, WARP_SIZE, cuda, origin};
use crate::plan::{Argument, Block};

/// A longer row than this is shared by a whole block.
const LONGEST_ROW_FOR_A_WARP: usize = 1024;

/// Neighbouring axes that a single index runs through.
struct MergedAxes {
    innermost: usize,
    /// The product of their lengths.
    len: usize,
}

impl MergedAxes {
    /// Whether, in each of `views`, a step along `outer_axis` is the same as `len` steps along these.
    fn continues_along(&self, outer_axis: usize, views: &[View]) -> bool {
        let continues = |view: &View| {
            view.strides[outer_axis] == view.strides[self.innermost] * self.len as isize
        };
        !views.is_empty() && views.iter().all(continues)
    }
}

/// Merges those of `axes` that all `views` allow. The result has the innermost first.
fn merge_axes(shape: &[usize], axes: &[usize], views: &[View]) -> Vec<MergedAxes> {
    let mut merged: Vec<MergedAxes> = Vec::new();
    for &axis in axes.iter().rev() {
        if shape[axis] == 1 {
            continue;
        }
        match merged.last_mut() {
            Some(inner) if inner.continues_along(axis, views) => inner.len *= shape[axis],
            _ => merged.push(MergedAxes { innermost: axis, len: shape[axis] }),
        }
    }
    merged
}

/// Vectors along the innermost of `axes`, for a kernel that merges the axes of `views`.
pub(crate) fn innermost_vectors(
    shape: &[usize],
    axes: &[usize],
    views: &[View],
) -> Option<Vectors> {
    let run = merge_axes(shape, axes, views).into_iter().next()?;
    let vectors = Vectors::along(run.innermost, run.len, views, true);
    (vectors.len > 1).then_some(vectors)
}

impl Code {
    /// Sets the number of blocks along the grid's two axes.
    pub fn set_grid(&mut self, blocks_x: usize, blocks_y: usize) {
        self.launch.overflows |= blocks_x > i32::MAX as usize;
        self.launch.blocks = [blocks_x as u32, blocks_y as u32];
    }

    /// Gives a hand-written kernel other blocks than the default, on which all methods below rely.
    pub fn set_block(&mut self, block: Block) {
        self.launch.block = block;
    }

    /// Launches `count` threads, and returns the variable that holds each one's number.
    pub fn threads(&mut self, count: usize) -> String {
        self.set_grid(count.div_ceil(THREADS), 1);
        let thread = self.declare("unsigned", "blockIdx.x * THREADS + threadIdx.x");
        let count = self.pass_int(count);
        cuda!(self, "if ({thread} >= {count}) return;");
        thread
    }

    /// Launches a thread for each position along `axes`, and returns that position. Neighbouring
    /// threads differ along the last of `axes`. The index along any other axis is 0.
    pub fn thread_per_position(&mut self, shape: &[usize], axes: &[usize]) -> Position {
        let count = axes.iter().map(|&axis| shape[axis]).product();
        let thread = self.threads(count);
        let mut position = origin(shape.len());
        self.unravel(&thread, shape, axes, &[], &mut position);
        position
    }

    /// Launches a warp for each row, or a block if the rows are long, and returns the variable that
    /// holds the row's number. It also defines `lanes`, the number of threads that share a row, and
    /// `lane`, this thread's place among them.
    pub fn lanes_per_row(&mut self, row_count: usize, width: usize) -> String {
        let lanes = if width > LONGEST_ROW_FOR_A_WARP { THREADS } else { WARP_SIZE };
        self.set_grid(row_count.div_ceil(THREADS / lanes), 1);
        let row_count = self.pass_int(row_count);
        cuda!(
            self,
            "const int lanes = {lanes};
             const int lane = threadIdx.x % lanes;
             const unsigned row = blockIdx.x * (THREADS / lanes) + threadIdx.x / lanes;
             if (row >= {row_count}) return;"
        );
        "row".into()
    }

    /// Splits `flat_index`, which counts through `axes` with the last one fastest, into the indices
    /// along them, and stores those in `position`.
    ///
    /// Each split costs a division. If the position will serve only to find elements of some views,
    /// name them in `mergeable`. Two axes that all of them cover with one stride are then not split:
    /// the inner index runs past its axis's end, and the outer one is left alone. So a kernel on
    /// contiguous tensors divides nothing, whatever their rank.
    pub fn unravel(
        &mut self,
        flat_index: &str,
        shape: &[usize],
        axes: &[usize],
        mergeable: &[View],
        position: &mut [String],
    ) {
        let merged = merge_axes(shape, axes, mergeable);
        let Some((outermost, inner)) = merged.split_last() else { return };
        let mut rest = flat_index.to_owned();
        for axes in inner {
            let quotient = self.divide(&rest, axes.len);
            let len = self.pass_int(axes.len);
            position[axes.innermost] = self.declare("int", &format!("{rest} - {quotient} * {len}"));
            rest = quotient;
        }
        position[outermost.innermost] = rest;
    }

    /// Declares a variable that holds `dividend / divisor`, computed by a multiplication. The method
    /// is from Granlund and Montgomery, "Division by invariant integers using multiplication".
    fn divide(&mut self, dividend: &str, divisor: usize) -> String {
        let shift = divisor.next_power_of_two().ilog2();
        let excess = (1_u128 << shift) - divisor as u128;
        let multiplier = (excess << 32) / divisor as u128 + 1;

        let multiplier = self.parameter("unsigned", Argument::Bits(multiplier as u64));
        let shift = self.pass_int(shift);
        self.declare("int", &format!("quotient({dividend}, {multiplier}, {shift})"))
    }
}
