//! The launches of a recurrent layer's time steps. Each step multiplies what the step before has
//! passed on by the recurrent weights, and hands the product to the cell's formula.
//!
//! In bf16, one kernel on tensor cores does both. Otherwise, and for wide layers, a call of cuBLASLt
//! comes before the cell's kernel. Either way the cell itself rounds what it passes on.

use whaam_compile::KernelInfo;
use whaam_compile::bind::{View, row_major};
use whaam_ir::{Builder, DType, Result, Val};

use super::split_gates;
use crate::Arithmetic;
use crate::codegen::matrices::{Moves, is_aligned};
use crate::codegen::{Code, THREADS, cuda};
use crate::lower::fusion::{Formula, Fusion, emit_formula};
use crate::lower::matmul::{MatMulViews, emit_matmul, transposed, zeros};
use crate::lower::{Binder, count_flops, narrow};
use crate::plan::{Block, Launch, Work};

const LIBRARY: &str = concat!(
    include_str!("../../../kernels/matrix.cu"),
    include_str!("../../../kernels/tensor_cores.cu"),
    include_str!("../../../kernels/recurrent.cu"),
);
// These two are the same as in the library.
const BLOCK_EXAMPLES: usize = 32;
const SLICE: usize = 32;

/// A layer with fewer hidden units than this stays in f32, as small matmuls do.
const FEWEST_ROUNDED_UNITS: usize = 32;
/// The fused kernel has small tiles. With more multiplications than this in a step, reading their
/// operands again and again would take longer than a second launch.
const MOST_FUSED_MULTIPLICATIONS: usize = 1 << 28;

/// From each gate's part of the product, and the other operands, to the values of the targets.
type CellFormula<'a> = &'a dyn for<'b> Fn(&[Val<'b>], &[Val<'b>]) -> Vec<Val<'b>>;

/// The elementwise part of one step. All views are `[1, examples, hidden units]`.
pub(super) struct Cell<'a> {
    pub operands: Vec<View>,
    pub targets: Vec<View>,
    pub formula: CellFormula<'a>,
}

pub(super) struct TimeLoop {
    /// The type of both factors.
    dtype: DType,
    is_fused: bool,
    /// The shape of a cell's operands.
    state_shape: Vec<usize>,
    /// How many terms each element of the product has.
    depth: usize,
    /// `[1, gates * hidden units, depth]`. In bf16, both factors are padded to whole slices.
    weights: View,
    /// The next step's left factor. Without one, its product is zero.
    left: Option<View>,
    /// How many steps so far have had a product.
    products: usize,
    /// A product of zeros. For the fused kernel, these hold the place of the real one.
    zeros: View,
    /// Memory for left factors that need a copy. Steps take two in turn, because some blocks still
    /// read one while others write the next.
    copies: Vec<View>,
}

impl TimeLoop {
    /// A loop whose steps multiply by the transpose of `weights`, and have the shape of `state`.
    pub fn new(binder: &mut Binder<'_>, weights: &View, state: &View) -> Result<Self> {
        let rounds =
            binder.device.arithmetic == Arithmetic::Bf16 && state.width() >= FEWEST_ROUNDED_UNITS;
        let is_small = state.shape[1] * weights.count() <= MOST_FUSED_MULTIPLICATIONS;
        let mut time_loop = Self {
            dtype: if rounds { DType::BF16 } else { DType::F32 },
            is_fused: rounds && is_small && binder.options.fuse_epilogues,
            state_shape: state.shape.to_vec(),
            depth: weights.width(),
            weights: weights.clone(),
            left: None,
            products: 0,
            zeros: zeros(binder, &[1, state.shape[1], weights.shape[1]])?,
            copies: Vec::new(),
        };
        if weights.is_row_major() {
            time_loop.weights = narrow::converted(binder, weights, time_loop.dtype);
        }
        time_loop.weights = time_loop.as_factor(binder, &time_loop.weights)?;
        Ok(time_loop)
    }

    /// Memory for the output at `position`, which holds the gates for the gradient. In bf16 they are
    /// rounded, as other activations are.
    pub fn saved_gates(&self, binder: &mut Binder<'_>, position: usize) -> View {
        if self.dtype == DType::BF16 && binder.options.stores_bf16 {
            binder.allocate(DType::BF16, &binder.output_shape(position), &row_major(3))
        } else {
            binder.output(position)
        }
    }

    /// Gives the first step a left factor.
    pub fn start_from(&mut self, binder: &mut Binder<'_>, left: &View) -> Result<()> {
        self.left = Some(self.as_factor(binder, left)?);
        Ok(())
    }

    /// Adds a step. The first targets of its `cell` are the gates of `passed_on`, which the next step
    /// multiplies.
    pub fn step(&mut self, binder: &mut Binder<'_>, cell: Cell<'_>, passed_on: View) -> Result<()> {
        let Cell { operands, mut targets, formula } = cell;
        let mut next_left = passed_on;
        let mut copied_gates = 0;
        if !self.is_factor(&next_left) {
            next_left = self.next_copy(binder)?;
            copied_gates = self.depth / self.hidden_units();
            targets.extend(split_gates(&self.unpadded(&next_left), copied_gates));
        }
        let gates = self.gates();
        let formula: Formula<'_> = &|_: &Builder, values| {
            let mut results = formula(&values[..gates], &values[gates..]);
            results.extend_from_within(..copied_gates);
            Ok(results)
        };

        let product = match &self.left {
            Some(left) if !self.is_fused => {
                let product = binder.allocate(DType::F32, &self.zeros.shape, &row_major(3));
                self.multiply(binder, left, None, &product);
                product
            }
            _ => self.zeros.clone(),
        };
        let operands = [split_gates(&product, gates), operands].concat();
        match &self.left {
            Some(left) if self.is_fused => {
                let cell = Fusion::of_formula(binder, &operands, formula)?;
                self.emit_fused(binder, left, &cell, &targets);
            }
            _ => emit_formula(binder, &binder.node.op.name(), &operands, &targets, formula)?,
        }
        self.products += usize::from(self.left.is_some());
        self.left = Some(next_left);
        Ok(())
    }

    /// Writes the product that one more step would get, plus `addend`, to `result`.
    pub fn finish(self, binder: &mut Binder<'_>, addend: Option<&View>, result: &View) {
        let left = self.left.as_ref().expect("a sequence without steps has no kernel");
        self.multiply(binder, left, addend, result);
    }

    fn hidden_units(&self) -> usize {
        self.state_shape[2]
    }

    /// How many parts the product has.
    fn gates(&self) -> usize {
        self.weights.shape[1] / self.hidden_units()
    }

    fn multiply(&self, binder: &mut Binder<'_>, left: &View, addend: Option<&View>, result: &View) {
        let left = &self.unpadded(left);
        let right = &transposed(&self.unpadded(&self.weights));
        emit_matmul(binder, self.dtype, MatMulViews { left, right, addend, result });
    }

    /// Adds the kernel in which a block multiplies a tile, and computes the `cell` for it.
    fn emit_fused(&self, binder: &mut Binder<'_>, left: &View, cell: &Fusion, targets: &[View]) {
        let gates = self.gates();
        // The library has room for 64 columns, and a wider tile of one gate would leave few blocks.
        let block_units = if gates == 1 { 32 } else { 16 };
        let turns = BLOCK_EXAMPLES * block_units / THREADS;
        let mut code = Code::with_library(LIBRARY);
        // Left to itself, the compiler saves registers, and so has fewer loads under way at once.
        code.set_block(Block { threads: THREADS, resident: Some(2) });
        let example_blocks = self.state_shape[1].div_ceil(BLOCK_EXAMPLES);
        code.set_grid(example_blocks, self.hidden_units().div_ceil(block_units));

        let depth = left.width();
        let left = code.matrix(left, Moves::Chunks);
        let weights = code.matrix(&self.weights, Moves::Chunks);
        let examples = code.pass_int(self.state_shape[1]);
        let units = code.pass_int(self.hidden_units());
        let position = ["0", "place.example", "place.unit"].map(String::from);
        let target_count = targets.len();
        // All loads come before the first store, so that they overlap.
        cuda!(
            code,
            "StepTile<{gates}, {block_units}> tile = {{{examples}, {units}, blockIdx.x, blockIdx.y}};
             tile.multiply<{depth}>({left}, {weights});
             float results[{turns}][{target_count}];
             UNROLL for (int turn = 0; turn < {turns}; turn++) {{
                 Place place = tile.place(turn);"
        );
        let product: Vec<_> =
            (0..gates).map(|gate| format!("tile.product(turn, {gate})")).collect();
        for (index, value) in cell.outputs_given(&mut code, &position, &product).iter().enumerate()
        {
            cuda!(code, "results[turn][{index}] = {value};");
        }
        cuda!(
            code,
            "}}
             UNROLL for (int turn = 0; turn < {turns}; turn++) {{
                 Place place = tile.place(turn);
                 if (!place.is_inside) continue;"
        );
        for (index, target) in targets.iter().enumerate() {
            let element = code.element_mut(target, &position);
            cuda!(code, "assign({element}, results[turn][{index}]);");
        }
        code.append("}");

        let flops = count_flops(2, &[self.state_shape[1], self.weights.shape[1], self.depth]);
        let name = format!("{}Step", binder.node.op.name());
        let info = KernelInfo { flops, ..KernelInfo::new(name, binder.node) };
        let launch = Launch { time: Some(self.products), ..code.finish() };
        binder.push(info, Work::Launch(launch));
    }

    /// Whether a step can multiply `view` where it is.
    fn is_factor(&self, view: &View) -> bool {
        let has_good_layout = if self.dtype == DType::BF16 {
            is_aligned(view) && view.width().is_multiple_of(SLICE) && !view.is_broadcast()
        } else {
            view.strides[1..].contains(&1) && !view.is_broadcast()
        };
        view.dtype == self.dtype && has_good_layout
    }

    /// `view` itself if it can be a factor, and else a copy that can.
    fn as_factor(&self, binder: &mut Binder<'_>, view: &View) -> Result<View> {
        if self.is_factor(view) {
            return Ok(view.clone());
        }
        let copy = self.allocate_factor(binder, view.shape[1])?;
        binder.copy(view, &self.unpadded(&copy));
        Ok(copy)
    }

    /// Memory for a left factor, other than the current one's.
    fn next_copy(&mut self, binder: &mut Binder<'_>) -> Result<View> {
        while self.copies.len() < 2 {
            self.copies.push(self.allocate_factor(binder, self.state_shape[1])?);
        }
        self.copies.swap(0, 1);
        Ok(self.copies[0].clone())
    }

    /// Memory for a factor, whose padding holds zeros.
    fn allocate_factor(&self, binder: &mut Binder<'_>, rows: usize) -> Result<View> {
        let multiple = if self.dtype == DType::BF16 { SLICE } else { 1 };
        let width = self.depth.next_multiple_of(multiple);
        let factor = binder.allocate(self.dtype, &[1, rows, width], &row_major(3));
        if width > self.depth {
            let padding = factor.sliced(2, self.depth, width - self.depth, 1);
            let zeros = zeros(binder, &padding.shape)?;
            binder.copy(&zeros, &padding);
        }
        Ok(factor)
    }

    fn unpadded(&self, factor: &View) -> View {
        factor.sliced(2, 0, self.depth, 1)
    }
}
