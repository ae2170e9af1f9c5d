//! Scatters, such as the gradient of an embedding table, without atomic additions. Those would add
//! in a different order in each run, and so give different bits.
//!
//! The updates are first sorted by destination. For the indices `[5, 2, 5]` that gives the *keys*
//! `(2, 1), (5, 0), (5, 2)`, each a destination and an update's position. The thread at the first key
//! of a destination then combines all its updates, in their original order.
//!
//! One destination, such as the padding token, may get most updates. So the keys are cut into
//! *chunks*, and an earlier kernel combines what each chunk starts with. The owning thread then takes
//! one subtotal for each further chunk that its destination reaches into.

use whaam_compile::bind::{View, row_major, rows_first};
use whaam_ir::{DType, Reduction};

use super::{Binder, emit};
use crate::codegen::{Code, Position, cuda, scalar};
use crate::plan::Access;

const LIBRARY: &str = include_str!("../../kernels/sort.cu");
/// The length of the sorted runs that the first kernel of the merge sort leaves.
const FIRST_RUN_LEN: usize = 128;
/// How many runs each further kernel merges into one.
const MERGED_RUNS: usize = 16;
/// The number of keys in a chunk.
const CHUNK_LEN: usize = 64;

/// The operands of a scatter. All views but the keys have the scattered axis first.
struct Scatter {
    reduction: Reduction,
    /// In order. Each has its destination in the upper 32 bits, and its update in the lower.
    keys: View,
    updates: View,
    /// For each chunk, the combined updates of the destination that the chunk starts with.
    subtotals: View,
    table: View,
}

/// Combines each update with the row of the first input that its index along `axis` names.
pub(super) fn scatter(binder: &mut Binder<'_>, axis: usize, reduction: Reduction) -> View {
    let base = binder.input(0);
    let indices = binder.dense_input(1);
    let axis_first = rows_first(base.rank(), axis);
    let output_order = if base.is_broadcast() { axis_first.clone() } else { base.order() };
    let output = binder.output_holding(0, 0, &output_order);
    let count = indices.count();
    if count == 0 {
        return output;
    }

    // The indices may have any shape, and count as one axis here.
    let mut updates_shape = base.shape.clone();
    updates_shape[axis] = count;
    let updates = binder.reshaped(&binder.input(2), &updates_shape).permuted(&axis_first);
    let keys = sorted_keys(binder, &indices, base.shape[axis]);
    let mut subtotals_shape = updates.shape.clone();
    subtotals_shape[0] = count.div_ceil(CHUNK_LEN);
    let subtotals = binder.allocate(base.dtype, &subtotals_shape, &row_major(base.rank()));

    let table = output.permuted(&axis_first);
    let scatter = Scatter { reduction, keys, updates, subtotals, table };
    let name = binder.node.op.name();
    if count > CHUNK_LEN {
        emit(binder, &name, scatter.subtotals_kernel());
    }
    emit(binder, &name, scatter.table_kernel());
    output
}

/// Adds the kernels of a merge sort, and returns the keys of `indices` into an axis of `axis_len`.
fn sorted_keys(binder: &mut Binder<'_>, indices: &View, axis_len: usize) -> View {
    let count = indices.count();
    let mut keys = binder.allocate(DType::U64, &[count], &[0]);
    let mut spare = binder.allocate(DType::U64, &[count], &[0]);

    let mut code = Code::with_library(LIBRARY);
    let arguments = [
        code.pointer(indices),
        code.pointer_mut(&keys),
        code.threads(count),
        code.pass_int(count),
        code.pass_int(FIRST_RUN_LEN),
        code.pass_int(axis_len),
    ];
    cuda!(code, "sort_runs({});", arguments.join(", "));
    emit(binder, "Sort", code);

    let mut run_len = FIRST_RUN_LEN;
    while run_len < count {
        let mut code = Code::with_library(LIBRARY);
        let arguments = [
            code.pointer(&keys),
            code.pointer_mut(&spare),
            code.threads(count),
            code.pass_int(count),
            code.pass_int(run_len),
            code.pass_int(MERGED_RUNS),
        ];
        cuda!(code, "merge_runs({});", arguments.join(", "));
        emit(binder, "Sort", code);
        std::mem::swap(&mut keys, &mut spare);
        run_len *= MERGED_RUNS;
    }
    keys
}

/// The same column as `position`, in another row.
fn in_row(position: &[String], row: &str) -> Position {
    let mut moved = position.to_vec();
    moved[0] = row.into();
    moved
}

impl Scatter {
    /// Fills the subtotals, with a thread for each chunk and column.
    fn subtotals_kernel(&self) -> Code {
        let mut code = Code::default();
        let axes = row_major(self.subtotals.rank());
        let position = code.thread_per_position(&self.subtotals.shape, &axes);
        let chunk = &position[0];
        self.combine_within_chunk(&mut code, &format!("{chunk} * {CHUNK_LEN}"), &position);
        let subtotal = code.element_mut(&self.subtotals, &position);
        cuda!(code, "{subtotal} = total;");
        code
    }

    /// Updates the table, with a thread for each key and column. Only those at the first key of a
    /// destination write anything.
    fn table_kernel(&self) -> Code {
        let mut code = Code::default();
        let axes = row_major(self.updates.rank());
        let position = code.thread_per_position(&self.updates.shape, &axes);
        self.combine_within_chunk(&mut code, &position[0], &position);

        // The sort gives this destination to each index that is out of range.
        let nowhere = code.pass_int(self.table.shape[0]);
        let next_chunk = format!("(next / {CHUNK_LEN})");
        let subtotal = code.element(&self.subtotals, &in_row(&position, &next_chunk));
        let with_subtotal = scalar::combine(self.reduction, "total", &subtotal);
        let element = code.element_mut(&self.table, &in_row(&position, "destination"));
        let updated = scalar::combine(self.reduction, &element, "total");
        cuda!(
            code,
            "if (destination == {nowhere} || follows_same_destination) return;
             for (; next < count && keys[next] >> 32 == destination; next += {CHUNK_LEN}) {{
                 total = {with_subtotal};
             }}
             {element} = {updated};"
        );
        code.note_access(Access::read(&self.table));
        code.limit_accesses(&self.table, self.updates.bytes());
        code
    }

    /// Writes the code that starts at the key `first_key`, and combines into `total` the updates that
    /// have its `destination` and lie in its chunk. It leaves `next` at the key after them.
    fn combine_within_chunk(&self, code: &mut Code, first_key: &str, position: &[String]) {
        let keys = code.pointer(&self.keys);
        let count = code.pass_int(self.keys.count());
        let ty = scalar::type_name(self.updates.dtype);
        let identity = scalar::identity(self.reduction, self.updates.dtype);
        let update = code.element(&self.updates, &in_row(position, "(unsigned)keys[next]"));
        let with_update = scalar::combine(self.reduction, "total", &update);
        cuda!(
            code,
            "const u64* keys = {keys};
             const unsigned count = {count};
             const unsigned first = {first_key};
             const unsigned destination = keys[first] >> 32;
             const bool follows_same_destination = first > 0 && keys[first - 1] >> 32 == destination;
             if (follows_same_destination && first % {CHUNK_LEN} != 0) return;
             {ty} total = {identity};
             unsigned next = first;
             do {{
                 total = {with_update};
                 next++;
             }} while (next < count && next % {CHUNK_LEN} != 0 && keys[next] >> 32 == destination);"
        );
    }
}
