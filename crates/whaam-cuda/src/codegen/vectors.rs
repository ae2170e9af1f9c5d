//! Wide loads and stores. A thread takes a *vector* of neighbouring elements along one axis, and moves
//! up to 16 bytes of it with one instruction, which a GPU needs to come near its memory's rate.
//!
//! The code for one element is written once, inside [`Code::for_each_element`]. There
//! [`Code::element`] puts the load of a whole vector ahead of the loop, and gives one element of that.

use whaam_compile::bind::View;
use whaam_ir::DType;

use super::{Code, cuda, scalar};

/// The most that one instruction moves.
const WIDEST_ACCESS_BYTES: usize = 16;
/// Longer vectors of narrow types would take too many registers for the wider ones beside them.
const LONGEST_VECTOR: usize = 8;

/// How many neighbours along which axis a thread takes at once.
#[derive(Clone, Copy)]
pub(crate) struct Vectors {
    pub axis: usize,
    pub len: usize,
}

impl Vectors {
    /// The longest vectors that help one of `views`, and that divide a run of `run_len` elements.
    pub fn along(axis: usize, run_len: usize, views: &[View], wide_loads: bool) -> Self {
        let contiguous =
            views.iter().filter(|view| view.strides[axis] == 1 && view.shape[axis] > 1);
        let mut len = 1;
        if wide_loads && let Some(smallest) = contiguous.map(|view| view.dtype.size()).min() {
            len = (WIDEST_ACCESS_BYTES / smallest).min(LONGEST_VECTOR);
        }
        while !run_len.is_multiple_of(len) {
            len /= 2;
        }
        Self { axis, len }
    }

    /// Whether the vector of `view` at `position` is contiguous and aligned. The position along the
    /// vectors' axis is a multiple of their length, and buffers start at a multiple of 256 bytes.
    fn are_aligned_in(self, view: &View, position: &[String]) -> bool {
        let multiple = self.len.min(WIDEST_ACCESS_BYTES / view.dtype.size());
        let keeps_alignment = |axis: usize| {
            axis == self.axis
                || position[axis] == "0"
                || view.shape[axis] == 1
                || view.strides[axis].unsigned_abs().is_multiple_of(multiple)
        };
        view.strides[self.axis] == 1
            && view.offset.is_multiple_of(multiple)
            && (0..view.rank()).all(keeps_alignment)
    }
}

/// The loop over a vector's elements that is being written.
pub(super) struct ElementLoop {
    vectors: Vectors,
    /// The statements that go ahead of it.
    loads: String,
}

impl Code {
    /// Writes a loop in which `in_vector` counts the elements of a vector, and `body` fills it.
    /// Positions in it are those of the vector's first element.
    pub fn for_each_element(&mut self, vectors: Vectors, body: impl FnOnce(&mut Self)) {
        let start = self.launch.body.len();
        cuda!(self, "UNROLL for (int in_vector = 0; in_vector < {}; in_vector++) {{", vectors.len);
        self.element_loop = Some(ElementLoop { vectors, loads: String::new() });
        body(self);
        self.append("}");
        let finished = self.element_loop.take().expect("loops do not nest");
        self.launch.body.insert_str(start, &finished.loads);
    }

    /// Within [`for_each_element`](Self::for_each_element), the current element of `view`, unless all
    /// of the vector are the same one.
    pub(super) fn element_of_vector(&mut self, view: &View, position: &[String]) -> Option<String> {
        let vectors = self.element_loop.as_ref()?.vectors;
        if vectors.len == 1 || view.repeats_along(vectors.axis) {
            return None;
        }
        let pointer = self.pointer(view);
        let offset = self.offset(view, position);
        if !vectors.are_aligned_in(view, position) {
            let stride = self.pass_int(view.strides[vectors.axis]);
            return Some(format!("{pointer}[{offset} + in_vector * {stride}]"));
        }
        let name = self.fresh_name();
        let load = format!("auto {name} = load_vector<{}>({pointer} + ({offset}));\n", vectors.len);
        self.element_loop.as_mut()?.loads.push_str(&load);
        Some(format!("{name}.at[in_vector]"))
    }

    /// Declares a vector, and returns its name.
    pub fn declare_vector(&mut self, vectors: Vectors, dtype: DType) -> String {
        let name = self.fresh_name();
        cuda!(self, "Vector<{}, {}> {name};", scalar::type_name(dtype), vectors.len);
        name
    }

    /// Writes the variable `vector` to `view`, from `position` on.
    pub fn store_vector(
        &mut self,
        vectors: Vectors,
        view: &View,
        position: &[String],
        vector: &str,
    ) {
        let start = format!("{} + ({})", self.pointer_mut(view), self.offset(view, position));
        if vectors.len == 1 || vectors.are_aligned_in(view, position) {
            cuda!(self, "store_vector({start}, {vector});");
        } else {
            let stride = self.pass_int(view.strides[vectors.axis]);
            cuda!(self, "store_strided({start}, {stride}, {vector});");
        }
    }
}
