//! The sizes that pictures are resized to. Each tool rounds in its own way, and one pixel more moves
//! the whole crop, so each rule is followed to the pixel.
//!
//! Sizes are `[height, width]`.

use serde::{Deserialize, Serialize};

/// A rule that gives a picture's new size. Exported models hold it, so its names are a stored format.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Resize {
    /// To a height and a width, whatever that does to the proportions. All other rules keep them.
    Exactly([usize; 2]),
    /// Until the shorter side has this length.
    ShortestEdge(usize),
    /// Likewise, but less if the longer side would exceed `longest`.
    Edges { shortest: usize, longest: usize },
    /// Likewise, and then each side up to a multiple. Before that, the longer side is rounded to the
    /// nearest pixel if `rounds`, and otherwise down.
    InMultiples { shortest: usize, multiple: usize, rounds: bool },
    /// Until it just covers this size, rounded to the nearest pixel.
    Covering([usize; 2]),
    /// Until it just fits in this size, rounded to the nearest pixel.
    Within([usize; 2]),
    /// Likewise, but rounded down.
    AtMost([usize; 2]),
}

impl Resize {
    /// The numbers of pixels that the rule names.
    pub fn sides(self) -> [usize; 2] {
        match self {
            Self::Exactly(size)
            | Self::Covering(size)
            | Self::Within(size)
            | Self::AtMost(size) => size,
            Self::ShortestEdge(edge) => [edge; 2],
            Self::Edges { shortest, longest } => [shortest, longest],
            Self::InMultiples { shortest, multiple, .. } => [shortest, multiple],
        }
    }

    /// The size that a picture of the `original` size gets.
    pub fn apply(self, original: [usize; 2]) -> [usize; 2] {
        let shorter = original[0].min(original[1]);
        let in_proportion = |edge: usize| original.map(|side| side * edge / shorter);
        let ratios =
            |size: [usize; 2]| [0, 1].map(|axis| original[axis] as f64 / size[axis] as f64);
        let divided = |ratio: f64| original.map(|side| rounded(side as f64 / ratio));

        let size = match self {
            Self::Exactly(size) => size,
            Self::ShortestEdge(edge) => in_proportion(edge),
            Self::Edges { shortest, longest } => between_edges(original, shortest, longest),
            Self::InMultiples { shortest, multiple, rounds } => {
                let scale = shortest as f64 / shorter as f64;
                let size = if rounds {
                    original.map(|side| rounded(side as f64 * scale))
                } else {
                    in_proportion(shortest)
                };
                size.map(|side| side.next_multiple_of(multiple))
            }
            Self::Covering(size) => divided(ratios(size).into_iter().fold(f64::INFINITY, f64::min)),
            Self::Within(size) => divided(ratios(size).into_iter().fold(0.0, f64::max)),
            Self::AtMost(size) => {
                let scales = [0, 1].map(|axis| size[axis] as f64 / original[axis] as f64);
                original.map(|side| (side as f64 * scales[0].min(scales[1])) as usize)
            }
        };
        size.map(|side| side.max(1))
    }
}

fn between_edges(original: [usize; 2], shortest: usize, longest: usize) -> [usize; 2] {
    let [height, width] = original;
    let shorter = height.min(width) as f64;
    let longer = height.max(width) as f64;
    let mut edge = shortest as f64;
    if longer / shorter * edge > longest as f64 {
        edge = longest as f64 * shorter / longer;
    }
    if rounded(edge) == height.min(width) {
        return original;
    }
    let other_edge = (edge * longer / shorter) as usize;
    if width < height { [other_edge, rounded(edge)] } else { [rounded(edge), other_edge] }
}

/// Rounds as Python does.
fn rounded(length: f64) -> usize {
    length.round_ties_even() as usize
}
