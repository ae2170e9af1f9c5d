//! The decoding of image files.

use whaam_ir::{DType, Dim, HostOp, Result, Tensor, TensorType, Val, ensure};

use crate::import::node::Node;
use crate::import::partial_type::PartialType;

operators! { n:
    "ImageDecoder" 20 None Plain => decode(n)?;
}

#[cfg(feature = "images")]
fn pixels(bytes: &[u8]) -> Result<Tensor> {
    let image = image::load_from_memory(bytes)
        .map_err(|why| whaam_ir::error!(Input, "cannot decode the image: {why}"))?
        .into_rgb8();
    Tensor::new(&image, &[image.height() as usize, image.width() as usize, 3])
}

#[cfg(not(feature = "images"))]
fn pixels(_: &[u8]) -> Result<Tensor> {
    unreachable!("the op is refused without the feature")
}

fn decode<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    ensure!(
        cfg!(feature = "images"),
        Unsupported,
        "decoding images needs the feature 'images' of the crate whaam"
    );
    let op = HostOp::new("ImageDecoder", TensorType::new(DType::Sequence, []), |inputs| {
        Ok(Tensor::container(DType::Sequence, [pixels(inputs[0].bytes())?]))
    });
    let image = n.scope.unboxed(
        op.apply(n.b, &[n.input(0)?]),
        &PartialType::tensor(DType::U8, [None, None, Some(Dim::from(3))]),
    )?;
    Ok(match n.choice("pixel_format", &["RGB", "BGR", "Grayscale"])? {
        "RGB" => image,
        "BGR" => image.flip(2),
        // The luma of ITU-R BT.601, in 16-bit fixed point.
        _ => (((image.cast(DType::I64)
            * n.b.constant(Tensor::new(&[19_595_i64, 38_470, 7471], &[3])?))
        .sum(&[2])
            + 32_768.0)
            / 65_536.0)
            .cast(DType::U8),
    })
}
