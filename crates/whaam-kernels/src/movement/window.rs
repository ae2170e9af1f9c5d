//! Finds the memory of a window into a tensor, for dynamic slices and updates.
//!
//! The window's size is fixed, but its starts are known only at run time. It wraps around the ends,
//! so no start is out of range: 3 elements from position 4 of 5 are those at 4, 0 and 1.

/// One axis of a dense tensor and of a dense window into it.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    /// The tensor's length.
    pub len: usize,
    /// The window's length.
    pub size: usize,
    /// The index of this axis's start in the `starts` of `for_runs`. Without one, the window takes the
    /// whole axis.
    pub start: Option<usize>,
}

/// A stretch that is contiguous in both the tensor and the window.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    /// Where it starts in the tensor.
    pub tensor_offset: usize,
    /// Where it starts in the window.
    pub window_offset: usize,
    /// Its length, which may be zero.
    pub len: usize,
}

/// A window's shape, ready to be placed at any starts.
#[derive(Clone, Debug)]
pub struct Window {
    /// The axes down to the innermost that has a start. Those after it are always taken whole.
    axes: Vec<Axis>,
    /// The stride of the last of `axes`, in the tensor and in the window alike.
    inner_len: usize,
}

impl Window {
    /// `axes` are in memory order, outermost first. Runs count `element_size` units for each element,
    /// so its size in bytes gives runs of bytes.
    pub fn new(mut axes: Vec<Axis>, element_size: usize) -> Self {
        let mut inner_len = element_size;
        while let Some(whole) = axes.pop_if(|axis| axis.start.is_none()) {
            inner_len *= whole.len;
        }
        Self { axes, inner_len }
    }

    /// Calls `visit` with each run of the window at `starts`. The time that this takes depends on the
    /// size of the window, not on that of the tensor.
    pub fn for_runs(&self, starts: &[i64], visit: &mut dyn FnMut(Run)) {
        self.visit_axes(&self.axes, starts, 0, 0, visit);
    }

    /// Visits the runs within `axes`, which are the inner ones that remain. The two indices are the
    /// position reached on the outer axes, flattened row-major, in the tensor and in the window.
    fn visit_axes(
        &self,
        axes: &[Axis],
        starts: &[i64],
        tensor_index: usize,
        window_index: usize,
        visit: &mut dyn FnMut(Run),
    ) {
        let Some((&Axis { len, size, start }, inner_axes)) = axes.split_first() else {
            return visit(self.run(0, 0, 1));
        };
        let start = start.map_or(0, |which| starts[which].rem_euclid(len as i64) as usize);
        let tensor_base = tensor_index * len;
        let window_base = window_index * size;

        if inner_axes.is_empty() {
            let before_wrap = size.min(len - start);
            visit(self.run(tensor_base + start, window_base, before_wrap));
            visit(self.run(tensor_base, window_base + before_wrap, size - before_wrap));
            return;
        }
        for position in 0..size {
            let tensor_index = tensor_base + (start + position) % len;
            self.visit_axes(inner_axes, starts, tensor_index, window_base + position, visit);
        }
    }

    /// The run of `count` positions of the last axis.
    fn run(&self, tensor_index: usize, window_index: usize, count: usize) -> Run {
        Run {
            tensor_offset: tensor_index * self.inner_len,
            window_offset: window_index * self.inner_len,
            len: count * self.inner_len,
        }
    }
}
