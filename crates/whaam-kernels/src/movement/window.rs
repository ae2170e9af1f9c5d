//! Windows whose starts are known only at run time, and which wrap around the ends.

/// One axis of a dense tensor and of a dense window into it.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    /// The tensor's length.
    pub len: usize,
    /// The window's length.
    pub size: usize,
    /// Which of the starts is this axis's, if it has one.
    pub start: Option<usize>,
}

/// The stretches that a window and its tensor have in common.
#[derive(Clone, Debug)]
pub struct Window {
    /// Down to the innermost axis that has a start.
    axes: Vec<Axis>,
    /// The length of one position of the last of them.
    unit: usize,
}

impl Window {
    /// Takes the axes from the outermost in memory, and the length of one element.
    pub fn new(mut axes: Vec<Axis>, element: usize) -> Self {
        let whole = axes.split_off(
            axes.iter().rposition(|axis| axis.start.is_some()).map_or(0, |last| last + 1),
        );
        Self { axes, unit: whole.iter().fold(element, |unit, axis| unit * axis.len) }
    }

    /// Calls `run` with each stretch's offset in the tensor, its offset in the window and its length.
    /// The time that this takes follows the window alone.
    pub fn for_runs(&self, starts: &[i64], run: &mut dyn FnMut(Run)) {
        self.visit(&self.axes, starts, [0, 0], run);
    }

    fn visit(
        &self,
        axes: &[Axis],
        starts: &[i64],
        [outer, within]: [usize; 2],
        run: &mut dyn FnMut(Run),
    ) {
        let Some((&Axis { len, size, start }, inner)) = axes.split_first() else {
            return run(Run { tensor_offset: 0, window_offset: 0, len: self.unit });
        };
        let start = start.map_or(0, |at| starts[at].rem_euclid(len as i64) as usize);
        let (outer, within) = (outer * len, within * size);
        if inner.is_empty() {
            let mut run =
                |tensor_offset, window_offset, len| run(Run { tensor_offset, window_offset, len });
            let unwrapped = size.min(len - start);
            run((outer + start) * self.unit, within * self.unit, unwrapped * self.unit);
            return run(
                outer * self.unit,
                (within + unwrapped) * self.unit,
                (size - unwrapped) * self.unit,
            );
        }
        for position in 0..size {
            self.visit(inner, starts, [outer + (start + position) % len, within + position], run);
        }
    }
}

/// A stretch that is contiguous in both the tensor and the window.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    /// Where it starts in the tensor.
    pub tensor_offset: usize,
    /// Where it starts in the window.
    pub window_offset: usize,
    /// Its length.
    pub len: usize,
}
