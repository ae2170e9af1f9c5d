//! Ops that rearrange blocks of an image.

use whaam_ir::{Dim, Result, Val, element_count, ensure};

use super::window::{pixels_read, sliding};
use crate::import::node::Node;

operators! { n:
    "DepthToSpace" 1 Exact => {
        let ((x, [batch, depth, height, width]), (block, is_depth_first)) = (n.shaped(0)?, settings(n)?);
        let channels = depth.floor_div(block * block);
        match is_depth_first {
            true => x.reshape(&[batch, block, block, channels, height, width]).permute(&[0, 3, 4, 1, 5, 2]),
            false => x.reshape(&[batch, channels, block, block, height, width]).permute(&[0, 1, 4, 2, 5, 3]),
        }
        .reshape(&[batch, channels, height * block, width * block])
    };
    "SpaceToDepth" 1 Exact => {
        let ((x, [batch, channels, height, width]), (block, is_depth_first)) = (n.shaped(0)?, settings(n)?);
        let [height, width] = [height, width].map(|len| len.floor_div(block));
        x.reshape(&[batch, channels, height, block, width, block])
            .permute(if is_depth_first { &[0, 3, 5, 1, 2, 4] } else { &[0, 1, 3, 5, 2, 4] })
            .reshape(&[batch, channels * block * block, height, width])
    };
    "Col2Im" 18 Exact => columns_to_image(n)?;
}

fn settings(n: &Node<'_, '_>) -> Result<(Dim, bool)> {
    Ok((n.count("blocksize", None)?.into(), n.choice("mode", &["DCR", "CRD"])? == "DCR"))
}

fn columns_to_image<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let ((x, [batch, depth, _]), image) = (n.shaped(0)?, n.dims(1)?);
    let sizes = n
        .dims(2)?
        .into_iter()
        .map(|size| n.scope.specialize(size, "the shape of a block"))
        .collect::<Result<Vec<_>>>()?;
    ensure!(sizes.len() == image.len(), Model, "the image and the block differ in rank");
    let targets = pixels_read(n.b, &sliding(n, &image, &sizes)?, &image);
    let channels = depth.floor_div(targets.dim(0));
    let blank = n.b.filled(x.dtype(), &[batch, channels, element_count(&image)], 0.0);
    Ok(blank
        .scatter_add(2, targets, x.reshape(&[vec![batch, channels], targets.shape()].concat()))
        .regroup(2, 1, &image))
}
