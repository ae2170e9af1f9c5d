//! Numbers the tiles of a batch of images, and finds which row each has in the matrix at each point.
//!
//! Along an axis, only a tile's first output needs the first point, and only its last output needs the
//! last point. A tile that hangs over the image's edge does without that point, and has no row there.
//! So 7 pixels take 6 + 5 points. The tiles of 14 pixels start one pixel early, and take 5 + 6 + 6 + 5.

use std::ops::Range;

use super::{OUTPUT_SIDE, SIDE, STRIDED_SIDE, Stride};

/// Along one axis, the points fall into three groups that the same tiles need: the first, the middle
/// ones and the last.
const GROUPS: usize = 3;

/// The group of one of `side` points. With a stride, the first and the last group have two.
#[inline(always)]
fn group_of(point: usize, side: usize) -> usize {
    let edge = if side == STRIDED_SIDE { 2 } else { 1 };
    usize::from(point >= edge) + usize::from(point >= side - edge)
}

/// Something for each group of points, down and across.
#[derive(Clone, Copy)]
pub(super) struct ByPoint<T>([[T; GROUPS]; GROUPS]);

impl<T: Copy> ByPoint<T> {
    #[inline(always)]
    fn from_fn(value: impl Fn(usize, usize) -> T) -> Self {
        Self(std::array::from_fn(|down| std::array::from_fn(|across| value(down, across))))
    }

    #[inline(always)]
    pub fn at(&self, side: usize, down: usize, across: usize) -> T {
        self.0[group_of(down, side)][group_of(across, side)]
    }

    #[inline(always)]
    pub fn map<U: Copy>(&self, function: impl Fn(T) -> U) -> ByPoint<U> {
        ByPoint::from_fn(|down, across| function(self.0[down][across]))
    }

    #[inline(always)]
    pub fn all(&self, test: impl Fn(T) -> bool) -> bool {
        self.0.as_flattened().iter().all(|&value| test(value))
    }
}

/// The tiles along one axis of the output.
#[derive(Clone, Debug)]
struct GridAxis {
    tiles: usize,
    /// How far before the output the first tile starts.
    shift: usize,
    /// For each group of points, the tiles that need it.
    needed: [Range<usize>; GROUPS],
}

impl GridAxis {
    fn new(len: usize) -> Self {
        let tiles = len.div_ceil(OUTPUT_SIDE);
        let overhang = tiles * OUTPUT_SIDE - len;
        let shift = usize::from(overhang >= 2);
        let needed = [shift..tiles, 0..tiles, 0..tiles - usize::from(overhang >= 1)];
        Self { tiles, shift, needed }
    }

    /// How many of the tiles before `tile` need a group of points.
    #[inline(always)]
    fn needing_before(&self, group: usize, tile: usize) -> usize {
        tile.min(self.needed[group].end).saturating_sub(self.needed[group].start)
    }

    #[inline(always)]
    fn first_position(&self, tile: usize) -> isize {
        (tile * OUTPUT_SIDE) as isize - self.shift as isize
    }
}

/// The tiles of a batch of images, numbered in row-major order.
#[derive(Clone, Debug)]
pub(super) struct Grid {
    stride: Stride,
    batch: usize,
    down: GridAxis,
    across: GridAxis,
}

/// Where a tile is in the grid.
#[derive(Clone, Copy)]
struct Cell {
    image: usize,
    y: usize,
    x: usize,
}

/// Consecutive tiles that are multiplied together.
pub(super) struct Chunk {
    stride: Stride,
    pub tiles: Range<usize>,
    /// How many tiles before these need each point.
    rows_before: ByPoint<usize>,
    /// How many of these do.
    rows: ByPoint<usize>,
}

impl Chunk {
    /// The rows of the matrix at `point`.
    #[inline]
    pub fn rows_at(&self, point: usize) -> usize {
        let at = |side: usize| self.rows.at(side, point / side, point % side);
        match self.stride {
            Stride::One => at(SIDE),
            Stride::Two => at(STRIDED_SIDE),
        }
    }

    /// The rows at all points together.
    pub fn total_rows(&self) -> usize {
        (0..self.stride.points()).map(|point| self.rows_at(point)).sum()
    }
}

/// One tile of a chunk.
pub(super) struct Place {
    pub image: usize,
    /// The first position of the window in it, which is -1 if it starts early.
    pub top: isize,
    pub left: isize,
    /// Its row at each point that it needs.
    pub rows: ByPoint<Option<usize>>,
}

impl Grid {
    /// The grid over `batch` images with so many positions of the window.
    pub fn new(batch: usize, height: usize, width: usize, stride: Stride) -> Self {
        Self { stride, batch, down: GridAxis::new(height), across: GridAxis::new(width) }
    }

    pub fn count(&self) -> usize {
        self.batch * self.down.tiles * self.across.tiles
    }

    #[inline]
    fn cell(&self, tile: usize) -> Cell {
        let line = tile / self.across.tiles;
        Cell {
            image: line / self.down.tiles,
            y: line % self.down.tiles,
            x: tile % self.across.tiles,
        }
    }

    /// How many of the tiles before `cell` need each point.
    #[inline]
    fn rows_before(&self, cell: Cell) -> ByPoint<usize> {
        ByPoint::from_fn(|down, across| {
            let lines =
                cell.image * self.down.needed[down].len() + self.down.needing_before(down, cell.y);
            let mut rows = lines * self.across.needed[across].len();
            if self.down.needed[down].contains(&cell.y) {
                rows += self.across.needing_before(across, cell.x);
            }
            rows
        })
    }

    pub fn chunk(&self, tiles: Range<usize>) -> Chunk {
        let rows_before = self.rows_before(self.cell(tiles.start));
        let rows_through = self.rows_before(self.cell(tiles.end));
        let rows = ByPoint::from_fn(|down, across| {
            rows_through.0[down][across] - rows_before.0[down][across]
        });
        Chunk { stride: self.stride, tiles, rows_before, rows }
    }

    /// The places of some `tiles` of `chunk`, in order.
    #[inline]
    pub fn places(&self, chunk: &Chunk, tiles: Range<usize>) -> impl Iterator<Item = Place> {
        let mut cell = self.cell(tiles.start);
        let before = self.rows_before(cell);
        let mut next_rows = ByPoint::from_fn(|down, across| {
            before.0[down][across] - chunk.rows_before.0[down][across]
        });
        tiles.map(move |_| {
            let mut rows = [[None; GROUPS]; GROUPS];
            for (down, needed_down) in self.down.needed.iter().enumerate() {
                for (across, needed_across) in self.across.needed.iter().enumerate() {
                    if needed_down.contains(&cell.y) && needed_across.contains(&cell.x) {
                        rows[down][across] = Some(next_rows.0[down][across]);
                        next_rows.0[down][across] += 1;
                    }
                }
            }
            let top = self.down.first_position(cell.y);
            let left = self.across.first_position(cell.x);
            let place = Place { image: cell.image, top, left, rows: ByPoint(rows) };
            cell = self.next_cell(cell);
            place
        })
    }

    #[inline(always)]
    fn next_cell(&self, Cell { image, y, x }: Cell) -> Cell {
        if x + 1 < self.across.tiles {
            Cell { image, y, x: x + 1 }
        } else if y + 1 < self.down.tiles {
            Cell { image, y: y + 1, x: 0 }
        } else {
            Cell { image: image + 1, y: 0, x: 0 }
        }
    }

    /// The first line of the first row of tiles that starts at or after `tile`.
    pub fn next_line(&self, tile: usize) -> Line {
        let Cell { image, y, .. } = self.cell(tile.next_multiple_of(self.across.tiles));
        Line { image, y: self.down.first_position(y).max(0) as usize }
    }
}

/// A line of positions of the window.
pub(super) struct Line {
    pub image: usize,
    pub y: usize,
}
