//! Ops that rearrange blocks of an image, without arithmetic on single pixels.
//!
//! DepthToSpace and SpaceToDepth trade channels for resolution, and are only reshapes and a
//! permutation. Col2Im adds overlapping patches back into an image.

use whaam_ir::{Dim, Result, Val, element_count, ensure};

use super::window::{pixels_read, sliding};
use crate::import::node::Node;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "DepthToSpace" 1 Exact => depth_to_space(n)?;
    "SpaceToDepth" 1 Exact => space_to_depth(n)?;
    "Col2Im" 18 Exact => columns_to_image(n)?;
}

/// How the pixels of a block and the channels are ordered along the depth.
#[derive(Clone, Copy)]
enum DepthOrder {
    /// `[row in block, column in block, channel]`, which ONNX calls DCR.
    BlockFirst,
    /// `[channel, row in block, column in block]`, which ONNX calls CRD.
    ChannelFirst,
}

fn depth_order(n: &Node<'_, '_>) -> Result<DepthOrder> {
    n.choose("mode", &[("DCR", DepthOrder::BlockFirst), ("CRD", DepthOrder::ChannelFirst)])
}

fn depth_to_space<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, [batch, depth, height, width]) = n.shaped(0)?;
    let block = Dim::from(n.count("blocksize", None)?);
    let channels = depth.floor_div(block * block);
    // Both give `[batch, channels, height, block, width, block]`.
    let blocks = match depth_order(n)? {
        DepthOrder::BlockFirst => {
            x.reshape(&[batch, block, block, channels, height, width]).permute(&[0, 3, 4, 1, 5, 2])
        }
        DepthOrder::ChannelFirst => {
            x.reshape(&[batch, channels, block, block, height, width]).permute(&[0, 1, 4, 2, 5, 3])
        }
    };
    Ok(blocks.reshape(&[batch, channels, height * block, width * block]))
}

fn space_to_depth<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, [batch, channels, old_height, old_width]) = n.shaped(0)?;
    let block = Dim::from(n.count("blocksize", None)?);
    let permutation = match depth_order(n)? {
        DepthOrder::BlockFirst => [0, 3, 5, 1, 2, 4],
        DepthOrder::ChannelFirst => [0, 1, 3, 5, 2, 4],
    };
    let height = old_height.floor_div(block);
    let width = old_width.floor_div(block);
    let blocks = x.reshape(&[batch, channels, height, block, width, block]);
    Ok(blocks.permute(&permutation).reshape(&[batch, channels * block * block, height, width]))
}

/// The input is `[batch, channels * taps, positions]`, the patches that a sliding window would cut
/// from the image. Each element is added to the pixel that it would be read from.
fn columns_to_image<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (columns, [batch, depth, _]) = n.shaped(0)?;
    let image_shape = n.dims(1)?;
    let block_shape = n.fixed_all(&n.dims(2)?, "the shape of a block")?;
    ensure!(
        block_shape.len() == image_shape.len(),
        Model,
        "the image and the block differ in rank"
    );

    let pixels = pixels_read(n.b, &sliding(n, &image_shape, &block_shape)?, &image_shape);
    let taps = pixels.dim(0);
    let channels = depth.floor_div(taps);
    let blank = n.b.filled(columns.dtype(), &[batch, channels, element_count(&image_shape)], 0.0);
    let patches = columns.reshape(&[vec![batch, channels], pixels.shape()].concat());
    Ok(blank.scatter_add(2, pixels, patches).regroup(2, 1, &image_shape))
}
