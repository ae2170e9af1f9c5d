//! The kernel of a fused graph that reduces its rows, sums its columns, or both.
//!
//! A few neighbouring threads, the *lanes*, share each row. In each *turn* a lane takes one vector of
//! it. The lanes pass over the row once for each reduction, and once more for all outputs. A short
//! row stays in registers from pass to pass, and a long one is loaded and computed again.
//!
//! Where columns are summed, a block takes many rows, and each thread keeps the sums of its columns.
//! The block then writes one row of partial sums, and a second kernel adds those up. Shapes alone
//! decide which terms meet, so the bits are the same in every run.

use whaam_compile::MAX_WIDTH_BESIDE_SUMS;
use whaam_compile::bind::{View, row_major};
use whaam_ir::{DType, Node, Reduction};

use super::formula::{Fusion, Variables};
use super::{Output, targets_of};
use crate::codegen::{Code, Position, THREADS, Vectors, WARP_SIZE, cuda, origin, scalar};
use crate::lower::{Binder, emit, reduce};

const LIBRARY: &str = include_str!("../../../kernels/column_sums.cu");
/// A lane keeps at most this many elements of a row in registers.
const MOST_KEPT_PER_LANE: usize = MAX_WIDTH_BESIDE_SUMS / THREADS;
/// About how many blocks sum columns. Each writes partial sums, so those with whole rows are fewer.
const BLOCKS_WITH_WHOLE_ROWS: usize = 256;
const BLOCKS_WITH_TILES: usize = 1024;
/// Tiles of columns lie along the grid's second axis, which has at most 65,535 blocks.
pub(super) const MOST_COLUMNS: usize = 65_535 * WARP_SIZE;
/// A lane that sums columns should get at least this many rows.
const FEWEST_ROWS_PER_LANE: usize = 4;

/// How the positions are spread over threads.
struct Tiling {
    vectors: Vectors,
    width: usize,
    row_count: usize,
    lanes: usize,
    /// How many turns cover a tile, if that is fixed when the kernel is compiled.
    turns: Option<usize>,
    /// Into how many tiles each row is cut. A row that is reduced has one.
    tiles_per_row: usize,
    /// How many blocks share the rows of each tile.
    row_blocks: usize,
}

impl Tiling {
    fn new(fusion: &Fusion, vectors: Vectors, sums_columns: bool) -> Self {
        let width = fusion.shape[vectors.axis];
        let row_count = fusion.shape.iter().product::<usize>() / width;
        let vector_count = width / vectors.len;

        let mut tiles_per_row = 1;
        let mut turns = Some(1);
        let lanes;
        let most_row_blocks;
        if fusion.reduces_rows() {
            let for_registers = width.div_ceil(MOST_KEPT_PER_LANE);
            let for_coalescing = vector_count.min(WARP_SIZE);
            lanes = for_registers.max(for_coalescing).next_power_of_two().min(THREADS);
            // A power of two lets rows of similar lengths share their code.
            let needed_turns = vector_count.div_ceil(lanes).next_power_of_two();
            turns = (width <= MAX_WIDTH_BESIDE_SUMS).then_some(needed_turns);
            most_row_blocks = BLOCKS_WITH_WHOLE_ROWS;
        } else {
            tiles_per_row = vector_count.div_ceil(WARP_SIZE);
            lanes = vector_count.div_ceil(tiles_per_row);
            most_row_blocks = BLOCKS_WITH_TILES.div_ceil(tiles_per_row);
        }

        let mut row_blocks = row_count.div_ceil(THREADS / lanes);
        if sums_columns {
            row_blocks = row_blocks.div_ceil(FEWEST_ROWS_PER_LANE).min(most_row_blocks);
        }
        Self { vectors, width, row_count, lanes, turns, tiles_per_row, row_blocks }
    }
}

/// Adds the kernels that store some values and sum others, for rows that run along `axis`.
pub(super) fn emit_rows(
    binder: &mut Binder<'_>,
    name: &str,
    fusion: &Fusion,
    axis: usize,
    stored: &[Output],
    sums: &[Output],
) {
    let views = [targets_of(stored), fusion.operands()].concat();
    let vectors = Vectors::along(axis, fusion.shape[axis], &views, binder.device.wide_loads);
    let tiling = Tiling::new(fusion, vectors, !sums.is_empty());

    let mut totals = Vec::new();
    let mut partials = Vec::new();
    for sum in sums {
        let total = sum.target.permuted(&[axis]).broadcast(&[1, tiling.width]);
        partials.push(if tiling.row_blocks == 1 && total.is_row_major() {
            total.clone()
        } else {
            binder.allocate(DType::F32, &[tiling.row_blocks, tiling.width], &row_major(2))
        });
        totals.push(total);
    }

    let mut kernel = RowKernel::open(fusion, &tiling, &views, sums.len());
    for node in fusion.graph.nodes() {
        kernel.compute_if_of_rows(node);
    }
    kernel.write_outputs(stored, sums);
    emit(binder, name, kernel.close(&partials));

    for (partial, total) in partials.iter().zip(&totals) {
        if partial != total {
            reduce::reduce_partials(binder, "Sum", Reduction::Sum, partial, total);
        }
    }
}

/// The kernel while it is being written.
struct RowKernel<'a> {
    fusion: &'a Fusion,
    tiling: &'a Tiling,
    code: Code,
    /// The row's first position, and the position of a vector in it.
    row_start: Position,
    in_row: Position,
    /// The values that are the same along the row.
    of_rows: Variables,
    /// The others, as far as they stay in registers from pass to pass.
    kept: Variables,
}

impl<'a> RowKernel<'a> {
    /// Writes the start of the kernel, up to the first statements for each row.
    fn open(fusion: &'a Fusion, tiling: &'a Tiling, views: &[View], sum_count: usize) -> Self {
        let mut code = Code::with_library(LIBRARY);
        code.set_grid(tiling.row_blocks, tiling.tiles_per_row);
        code.allow_shared_launch();
        // Shuffles want a constant, and without them all widths can share the code.
        let lanes = if fusion.reduces_rows() {
            tiling.lanes.to_string()
        } else {
            code.pass_int(tiling.lanes)
        };
        let width = code.pass_int(tiling.width);
        let row_count = code.pass_int(tiling.row_count);
        let len = tiling.vectors.len;
        let turns = tiling.turns.unwrap_or(1);
        cuda!(
            code,
            "const unsigned lanes = {lanes};
             const unsigned lane = threadIdx.x % lanes;
             const unsigned width = {width};
             const unsigned row_count = {row_count};
             const unsigned rows_per_block = THREADS / lanes;
             const unsigned first_column = blockIdx.y * lanes * {len};"
        );
        for number in 0..sum_count {
            cuda!(code, "float column_sums{number}[{turns}][{len}] = {{}};");
        }

        // All threads must reach the shuffles and barriers. So one without a row or a column computes
        // another's again, and stores nothing.
        cuda!(
            code,
            "unsigned first_row = blockIdx.x * rows_per_block;
             for (; first_row < row_count; first_row += gridDim.x * rows_per_block) {{
                 const unsigned row_in_block = threadIdx.x / lanes;
                 const bool has_row = row_in_block < rows_per_block && first_row + row_in_block < row_count;
                 const unsigned row = has_row ? first_row + row_in_block : first_row;"
        );
        let axis = tiling.vectors.axis;
        let mut outer_axes = fusion.leading_order();
        outer_axes.retain(|&other| other != axis);
        let mut row_start = origin(fusion.shape.len());
        code.unravel("row", &fusion.shape, &outer_axes, views, &mut row_start);
        let mut in_row = row_start.clone();
        in_row[axis] = "column".into();

        let mut kept = Variables::default();
        if fusion.reduces_rows() && tiling.turns.is_some() {
            // The compiler gives registers only to those that a later pass reads.
            let computed = fusion.graph.nodes().iter().map(|node| node.outputs[0]);
            for value in fusion.graph.inputs.iter().copied().chain(computed) {
                let ty = scalar::type_name(fusion.graph.ty(value).dtype);
                let array = code.fresh_name();
                cuda!(code, "{ty} {array}[{turns}][{len}];");
                kept.places.insert(value, format!("{array}[turn][in_vector]"));
            }
        }
        Self { fusion, tiling, code, row_start, in_row, of_rows: Variables::default(), kept }
    }

    /// Starts a loop over the row, and returns the values that it need not compute.
    fn open_pass(&mut self) -> Variables {
        let len = self.tiling.vectors.len;
        match self.tiling.turns {
            Some(turns) => cuda!(self.code, "UNROLL for (int turn = 0; turn < {turns}; turn++) {{"),
            None => cuda!(
                self.code,
                "#pragma unroll 2
                 for (unsigned turn = 0; turn * lanes * {len} < width; turn++) {{"
            ),
        }
        cuda!(
            self.code,
            "const unsigned wanted_column = first_column + (turn * lanes + lane) * {len};
             const bool has_column = wanted_column < width;
             const unsigned column = has_column ? wanted_column : 0;"
        );
        let mut variables = self.kept.clone();
        variables.known.extend(self.of_rows.known.clone());
        variables
    }

    /// Computes the result of `node` once for the row, if it is the same along it.
    fn compute_if_of_rows(&mut self, node: &Node) {
        let fusion = self.fusion;
        let output = node.outputs[0];
        let is_in_memory = node.inputs.is_empty() || fusion.loads.contains_key(&output);
        if is_in_memory || fusion.term_of_closing_sum(output).is_some() {
            return;
        }
        let axis = self.tiling.vectors.axis;
        for &input in &node.inputs {
            if fusion.loads.get(&input).is_some_and(|view| view.repeats_along(axis)) {
                fusion.compute(&mut self.code, &mut self.of_rows, &self.row_start, input);
            }
        }

        if let Some(reduction) = fusion.row_reduction(node) {
            self.reduce_row(node, reduction);
        } else if node.inputs.iter().all(|input| self.of_rows.known.contains_key(input)) {
            fusion.compute(&mut self.code, &mut self.of_rows, &self.row_start, output);
        }
    }

    fn reduce_row(&mut self, node: &Node, reduction: Reduction) {
        let total = self.code.declare("float", scalar::identity(reduction, DType::F32));
        let mut variables = self.open_pass();
        self.code.for_each_element(self.tiling.vectors, |code| {
            let term = self.fusion.compute(code, &mut variables, &self.in_row, node.inputs[0]);
            cuda!(code, "if (has_column) {total} = {};", scalar::combine(reduction, &total, &term));
        });
        if self.tiling.turns.is_some() {
            self.kept = variables;
        }

        // Groups and decompositions take only sums and maxima.
        let across_lanes = if reduction == Reduction::Max { "Max" } else { "Sum" };
        cuda!(self.code, "}}\n{total} = reduce_lanes<Reduction::{across_lanes}>({total}, lanes);");
        self.of_rows.known.insert(node.outputs[0], total);
    }

    /// The last pass. It computes all outputs of a vector before it stores any, since a target may be
    /// an operand.
    fn write_outputs(&mut self, stored: &[Output], sums: &[Output]) {
        let fusion = self.fusion;
        let vectors = self.tiling.vectors;
        let (per_element, per_row): (Vec<&Output>, Vec<&Output>) =
            stored.iter().partition(|output| output.target.shape == fusion.shape);

        let mut variables = self.open_pass();
        let results: Vec<_> = per_element
            .iter()
            .map(|output| self.code.declare_vector(vectors, output.target.dtype))
            .collect();
        self.code.for_each_element(vectors, |code| {
            for (output, result) in per_element.iter().zip(&results) {
                let value = fusion.output_at(code, &mut variables, &self.in_row, output);
                cuda!(code, "{result}.at[in_vector] = {value};");
            }
            for (number, sum) in sums.iter().enumerate() {
                let term = fusion.output_at(code, &mut variables, &self.in_row, sum);
                cuda!(code, "if (has_row) column_sums{number}[turn][in_vector] += {term};");
            }
        });
        self.code.append("if (has_row && has_column) {");
        for (output, result) in per_element.iter().zip(&results) {
            self.code.store_vector(vectors, &output.target, &self.in_row, result);
        }
        self.code.append("}\n}");

        for output in per_row {
            let value =
                fusion.output_at(&mut self.code, &mut self.of_rows, &self.row_start, output);
            let element = self.code.element_mut(&output.target, &self.row_start);
            cuda!(self.code, "if (has_row && lane == 0) {element} = {value};");
        }
    }

    /// Ends the loop over rows, and writes the block's row of each of `partials`.
    fn close(mut self, partials: &[View]) -> Code {
        self.code.append("}");
        for (number, partial) in partials.iter().enumerate() {
            let row = format!("{} + blockIdx.x * width", self.code.pointer_mut(partial));
            cuda!(
                self.code,
                "store_column_sums(column_sums{number}, {row}, first_column, width, lanes);"
            );
        }
        self.code
    }
}
