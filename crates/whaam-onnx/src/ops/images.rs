//! ImageDecoder, which turns the bytes of an image file into `[height, width, channels]`.
//!
//! The decoders are large, so they are behind the feature `images`.

use whaam_ir::{DType, Dim, HostOp, Result, Tensor, TensorType, Val, ensure};

use crate::import::node::Node;
use crate::import::partial_type::PartialType;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "ImageDecoder" 20 None Plain => image_decoder(n)?;
}

#[cfg(feature = "images")]
fn decode_rgb(bytes: &[u8]) -> Result<Tensor> {
    let image = image::load_from_memory(bytes)
        .map_err(|why| whaam_ir::error!(Input, "cannot decode the image: {why}"))?
        .into_rgb8();
    Tensor::new(&image, &[image.height() as usize, image.width() as usize, 3])
}

#[cfg(not(feature = "images"))]
fn decode_rgb(_: &[u8]) -> Result<Tensor> {
    unreachable!("the op is refused without the feature")
}

fn image_decoder<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    ensure!(
        cfg!(feature = "images"),
        Unsupported,
        "decoding images needs the feature 'images' of the crate whaam"
    );
    // The size of the image depends on the data, so the host op gives it inside a list.
    let decoder = HostOp::new("ImageDecoder", TensorType::new(DType::Sequence, []), |inputs| {
        Ok(Tensor::container(DType::Sequence, [decode_rgb(inputs[0].bytes())?]))
    });
    let boxed = decoder.apply(n.b, &[n.input(0)?]);
    let rgb = n
        .scope
        .unboxed(boxed, &PartialType::tensor(DType::U8, [None, None, Some(Dim::from(3))]))?;
    match n.choice("pixel_format", &["RGB", "BGR", "Grayscale"])? {
        "RGB" => Ok(rgb),
        "BGR" => Ok(rgb.flip(2)),
        _ => grayscale(rgb),
    }
}

/// The luma of ITU-R BT.601, computed in 16-bit fixed point and rounded to nearest.
fn grayscale(rgb: Val<'_>) -> Result<Val<'_>> {
    const ONE: f64 = 65_536.0;
    let weights = Tensor::new(&[19_595_i64, 38_470, 7471], &[3])?;
    let luma = (rgb.cast(DType::I64) * rgb.builder.constant(weights)).sum(&[2]);
    Ok(((luma + ONE / 2.0) / ONE).cast(DType::U8))
}
