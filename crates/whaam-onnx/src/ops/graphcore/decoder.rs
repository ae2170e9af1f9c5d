//! The prefix beam search for CTC (Hannun et al., 2014), without a language model.

use std::collections::BTreeMap;
use std::sync::Arc;

use whaam_ir::{DType, Dim, HostOp, Op, Result, Tensor, TensorType, Val, ensure};

use crate::import::node::Node;
use crate::ops::index::sequence_lengths;

operators! { n:
    "CtcBeamSearchDecoder" 1 None Plain => decoder(n)?;
}

const NEVER: f64 = f64::NEG_INFINITY;

fn log_add(a: f64, b: f64) -> f64 {
    if a == NEVER { b } else { a.max(b) + (-(a - b).abs()).exp().ln_1p() }
}

/// The likeliest labellings of `frames`, best first, each with its log-probability.
fn search<'f>(
    frames: impl Iterator<Item = &'f [f64]>,
    blank: usize,
    width: usize,
) -> Vec<(Vec<usize>, f64)> {
    // A prefix has the log-probabilities of its paths that end in a blank, and of the others.
    let mut beam = vec![(Vec::new(), [0.0, NEVER])];
    for frame in frames {
        let mut next = BTreeMap::<Vec<usize>, [f64; 2]>::new();
        let mut add = |prefix: Vec<usize>, side: usize, term: f64| {
            let sum = &mut next.entry(prefix).or_insert([NEVER; 2])[side];
            *sum = log_add(*sum, term);
        };
        for (prefix, [closed, open]) in &beam {
            for (class, &chance) in frame.iter().enumerate() {
                let either = log_add(*closed, *open) + chance;
                let longer = || [&prefix[..], &[class]].concat();
                if class == blank {
                    add(prefix.clone(), 0, either);
                } else if prefix.last() == Some(&class) {
                    add(prefix.clone(), 1, open + chance);
                    add(longer(), 1, closed + chance);
                } else {
                    add(longer(), 1, either);
                }
            }
        }
        beam = next.into_iter().collect();
        beam.sort_by(|(_, a), (_, b)| log_add(b[0], b[1]).total_cmp(&log_add(a[0], a[1])));
        beam.truncate(width);
    }
    beam.into_iter().map(|(prefix, [closed, open])| (prefix, log_add(closed, open))).collect()
}

fn decoder<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let ((x, [time, batch, classes]), blank) = (n.shaped(0)?, n.int("blank", 0)?);
    let (width, paths) =
        (n.count("beam_width", Some(100))? as usize, n.count("top_paths", Some(1))? as usize);
    let fits = (0..n.fixed(classes, "the number of classes")? as i64).contains(&blank)
        && paths <= width
        && x.dtype().is_float();
    ensure!(
        fits,
        Model,
        "expected floats, a blank among their {classes} classes, and no more paths than the beam's width"
    );
    let run = move |inputs: &[Tensor]| {
        let &[time, batch, classes] = inputs[0].shape() else {
            unreachable!("the rank was checked")
        };
        let (values, mut found) = (inputs[0].floats(), Vec::new());
        let mut labels = Tensor::zeros(DType::U32, &[batch, paths, time])?;
        for (example, len) in inputs[1].integers().into_iter().enumerate() {
            let frames = values.chunks(classes).skip(example).step_by(batch).take(len as usize);
            let mut best = search(frames, blank as usize, width);
            best.resize(paths, (Vec::new(), NEVER));
            found.extend(best);
        }
        for (path, row) in found.iter().zip(labels.bytes_mut()?.chunks_mut(4 * time.max(1))) {
            row.iter_mut()
                .zip(path.0.iter().flat_map(|&class| (class as u32).to_ne_bytes()))
                .for_each(|(byte, own)| *byte = own);
        }
        Ok(vec![
            Tensor::from_floats(
                inputs[0].dtype(),
                &[batch, paths],
                found.iter().map(|path| path.1),
            )?,
            Tensor::from_integers(
                DType::U32,
                &[batch, paths],
                found.iter().map(|path| path.0.len() as i128),
            )?,
            labels,
        ])
    };
    let each = [batch, Dim::from(paths)];
    let outputs = vec![
        TensorType::new(x.dtype(), each),
        TensorType::new(DType::U32, each),
        TensorType::new(DType::U32, [batch, each[1], time]),
    ];
    let op = HostOp {
        name: "CtcBeamSearchDecoder".into(),
        outputs,
        run: Arc::new(run),
        direct: None,
        collective: None,
        gradient: None,
    };
    Ok(n.b
        .ops::<3>(Op::Host(op), &[x.detach(), sequence_lengths(n, 1, time)?.reshape(&[batch])])
        .into())
}
