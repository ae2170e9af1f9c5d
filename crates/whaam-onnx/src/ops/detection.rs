//! Ops on boxes and regions of images.

use whaam_ir::{
    Binary, DType, Dim, HostOp, IndexKind, Op, Reduction, Result, Tensor, TensorType, Unary, Val,
    ensure,
};

use super::sampling::{blend, corners, linear_taps};
use crate::import::node::{Node, required};
use crate::import::partial_type::PartialType;

operators! { n:
    "NonMaxSuppression" 10 None Plain => suppress(n)?;
    "RoiAlign" 10 Exact Wide => align(n)?;
    "MaxRoiPool" 1 Exact Wide => pool(n)?;
}

/// The lowest and the highest coordinate on each of two axes.
type Rectangle = [[f32; 2]; 2];

fn overlap(a: &Rectangle, b: &Rectangle) -> f32 {
    let area = |sides: &Rectangle| {
        (sides[0][1] - sides[0][0]).max(0.0) * (sides[1][1] - sides[1][0]).max(0.0)
    };
    let shared = area(&[0, 1].map(|axis| [a[axis][0].max(b[axis][0]), a[axis][1].min(b[axis][1])]));
    if shared > 0.0 { shared / (area(a) + area(b) - shared) } else { 0.0 }
}

/// Takes the boxes, the scores, the most boxes for each class and both thresholds.
fn survivors(inputs: &[Tensor], is_centred: bool) -> Result<Tensor> {
    let (&[batch, classes, count], boxes) = (inputs[1].shape(), &inputs[0]) else {
        unreachable!("the scores have three axes")
    };
    ensure!(
        boxes.shape() == [batch, count, 4],
        Input,
        "expected boxes of shape {:?}, found {}",
        [batch, count, 4],
        boxes.ty()
    );
    let (most, [largest_overlap, lowest_score]) =
        (inputs[2].integers()[0].max(0) as usize, [3, 4].map(|at| inputs[at].floats()[0] as f32));
    let rectangle = |corners: &[f32; 4]| {
        [0, 1].map(|axis| match (corners[axis], corners[axis + 2]) {
            (centre, len) if is_centred => [centre - len / 2.0, centre + len / 2.0],
            (a, b) => [a.min(b), a.max(b)],
        })
    };
    let rectangles: Vec<Rectangle> =
        boxes.as_slice()?.as_chunks().0.iter().map(rectangle).collect();
    let mut selected = Vec::new();
    for (row, scores) in inputs[1].as_slice::<f32>()?.chunks(count.max(1)).enumerate() {
        let (own, mut kept) = (&rectangles[row / classes * count..], Vec::<usize>::new());
        let mut order: Vec<_> = (0..count).filter(|&index| scores[index] > lowest_score).collect();
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        for index in order {
            if kept.len() < most
                && kept.iter().all(|&better| overlap(&own[index], &own[better]) <= largest_overlap)
            {
                kept.push(index);
            }
        }
        selected.extend(
            kept.into_iter()
                .flat_map(|index| [row / classes, row % classes, index].map(|at| at as i64)),
        );
    }
    Ok(Tensor::container(DType::Sequence, [Tensor::new(&selected, &[selected.len() / 3, 3])?]))
}

fn suppress<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let is_centred = n.flag("center_point_box", false)?;
    let setting = |position, dtype, default| {
        n.optional(position)
            .map_or_else(|| n.b.scalar(dtype, default), |value| value.reshape(&[]).cast(dtype))
    };
    let [boxes, scores] = [n.shaped::<3>(0)?, n.shaped(1)?].map(|input| input.0.cast(DType::F32));
    let inputs = [
        boxes,
        scores,
        setting(2, DType::I64, 0.0),
        setting(3, DType::F32, 0.0),
        setting(4, DType::F32, f64::NEG_INFINITY),
    ];
    let op =
        HostOp::new("NonMaxSuppression", TensorType::new(DType::Sequence, []), move |inputs| {
            survivors(inputs, is_centred)
        });
    n.scope
        .unboxed(op.apply(n.b, &inputs), &PartialType::tensor(DType::I64, [None, Some(3.into())]))
}

/// Loops over the samples within a bin, each time for all bins of all regions.
fn align<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let ((x, [batch, channels, ..]), (boxes, [count, _])) = (n.shaped::<4>(0)?, n.shaped(1)?);
    let modes = if n.opset >= 16 {
        ["half_pixel", "output_half_pixel"]
    } else {
        ["output_half_pixel", "half_pixel"]
    };
    let is_aligned = n.choice("coordinate_transformation_mode", &modes)? == "half_pixel";
    let (averages, ratio) =
        (n.choice("mode", &["avg", "max"])? == "avg", n.int("sampling_ratio", 0)?);
    let bins =
        [n.count("output_height", Some(1))?, n.count("output_width", Some(1))?].map(Dim::from);
    let boxes = (boxes.cast(x.dtype()) * n.float("spatial_scale", 1.0)?
        - if is_aligned { 0.5 } else { 0.0 })
    .reshape(&[count, 4.into()]);
    let which = n
        .integers(2)?
        .reshape(&[count])
        .apply(Op::CheckIndex { len: batch, kind: IndexKind::Start });
    let (mut captures, mut most) = (vec![x, which.along(0, 3)], Vec::new());
    for (axis, &bins) in bins.iter().enumerate() {
        let [start, end] = [1, 3].map(|column| boxes.layer(1, column - axis).along(0, 3));
        let size = if is_aligned { end - start } else { (end - start).max(1.0) } / bins;
        let samples =
            if ratio > 0 { n.b.scalar(x.dtype(), ratio as f64) } else { size.apply(Unary::Ceil) };
        most.push(n.scope.length(samples.ravel().reduce(Reduction::Max, &[0]).max(0.0))?);
        captures.extend([start, size, samples]);
    }
    let shape = [count, bins[0], bins[1], channels];
    let first = n.b.filled(x.dtype(), &shape, if averages { 0.0 } else { f64::NEG_INFINITY });
    let total = n.b.repeat(most[0] * most[1], &[first], &captures, |step, total, captures| {
        let (b, x) = (step.builder, captures[0]);
        let (mut is_sample, mut is_inside, mut taps) =
            (b.scalar(DType::Bool, 1.0), b.scalar(DType::Bool, 1.0), Vec::new());
        for (axis, (&[start, size, samples], sample)) in captures[2..]
            .as_chunks()
            .0
            .iter()
            .zip([step / most[1], step.binary(Binary::Rem, most[1])])
            .enumerate()
        {
            let (sample, len) = (sample.cast(x.dtype()), x.dim(2 + axis));
            let at = start
                + b.positions(&shape[..3], 1 + axis).cast(x.dtype()) * size
                + (sample + 0.5) * size / samples.max(1.0);
            (is_sample, is_inside) =
                (is_sample & sample.less(samples), is_inside & at.at_least(-1.0) & at.at_most(len));
            taps.push(linear_taps(at.max(0.0).min(len - 1)));
        }
        let [is_sample, is_inside] =
            [is_sample, is_inside].map(|flags| flags.unsqueeze(flags.rank()));
        Ok(vec![match averages {
            true => total[0] + (is_sample & is_inside).select(blend(x, captures[1], &taps), 0.0),
            false => corners(x, captures[1], &taps).into_iter().fold(total[0], |best, corner| {
                is_sample.select(best.max(is_inside.select(corner, 0.0)), best)
            }),
        }])
    })?[0];
    let samples = captures[4] * captures[7];
    let y = if averages {
        total / samples.max(1.0).unsqueeze(samples.rank())
    } else {
        total.greater(f64::NEG_INFINITY).select(total, 0.0)
    };
    Ok(y.move_axis(3, 1))
}

/// Loops over the regions, and takes the largest along one axis and then along the other.
fn pool<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let ((x, _), (boxes, [count, _]), scale) =
        (n.shaped::<4>(0)?, n.shaped(1)?, n.float("spatial_scale", 1.0)?);
    let bins = required(n.ints("pooled_shape")?, "pooled_shape")?;
    ensure!(
        bins.len() == 2 && bins.iter().all(|&bins| bins > 0),
        Model,
        "pooled_shape needs two positive numbers"
    );
    let outputs = n.b.repeat(
        count,
        &[],
        &[x, boxes.reshape(&[count, 5.into()]).detach()],
        |step, _, captures| {
            let (b, region) = (step.builder, captures[1].gather(0, step));
            let which = region
                .layer(0, 0)
                .cast(DType::I64)
                .apply(Op::CheckIndex { len: x.dim(0), kind: IndexKind::Start });
            let mut y = captures[0].gather(0, which);
            for (axis, &bins) in bins.iter().enumerate() {
                let [start, end] =
                    [2, 4].map(|column| (region.layer(0, column - axis) * scale + 0.5).floor());
                let edges = b.iota(bins.saturating_add(1)).cast(y.dtype()).unsqueeze(1)
                    * ((end - start + 1.0).max(1.0) / bins as f64);
                let places = b.iota(y.dim(1)).cast(y.dtype()) - start;
                let is_in_bin = places.at_least(edges.narrow(0, 0, bins).floor())
                    & places.less(edges.narrow(0, 1, bins).apply(Unary::Ceil));
                y = is_in_bin
                    .select(y.transpose().unsqueeze(2), f64::NEG_INFINITY)
                    .reduce(Reduction::Max, &[3])
                    .squeeze(&[3]);
            }
            Ok(vec![y.greater(f64::NEG_INFINITY).select(y, 0.0)])
        },
    )?;
    Ok(outputs[0])
}
