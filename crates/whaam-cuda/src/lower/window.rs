//! Kernels that slide a window: patches and their transpose, max pools and depthwise convolutions.
//!
//! In each view the spatial axes come last.

use whaam_compile::bind::{View, channels_last};
use whaam_ir::{DType, Reduction, Result, Window, WindowAxis};

use super::reduce::{Domain, emit_reduction};
use super::{Binder, emit, product};
use crate::code::{Code, Position, put, scalar};

/// From a position of the window to the input, or back.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Way {
    ToInput,
    ToOutput,
}

/// Where a tap leads, and whether that is inside the view.
struct Reach {
    taps: Position,
    there: Position,
    is_inside: String,
}

fn reach(
    code: &mut Code,
    (window, way): (&Window, Way),
    taps: Position,
    at: &[String],
    other: &View,
) -> Result<Reach> {
    let (lead, mut conditions) = (other.rank() - window.len(), vec!["true".to_owned()]);
    let mut there = at[..lead].to_vec();
    for (axis, WindowAxis { stride, dilation, pads, .. }) in window.iter().enumerate() {
        let (own, tap, pad) =
            (&at[at.len() - window.len() + axis], &taps[axis], code.int(pads.before.bound()?));
        let position = match way {
            Way::ToInput => format!("(int){own} * {stride} + (int){tap} * {dilation} - {pad}"),
            Way::ToOutput => {
                let padded =
                    code.local("int", format!("(int){own} + {pad} - (int){tap} * {dilation}"));
                conditions.push(format!("{padded} % {stride} == 0"));
                format!("{padded} / {stride}")
            }
        };
        there.push(code.local("unsigned", position));
        conditions.push(format!("{} < {}", there[lead + axis], code.int(other.shape[lead + axis])));
    }
    Ok(Reach { taps, there, is_inside: code.local("bool", conditions.join(" && ")) })
}

/// Opens a loop over all taps, in which `tap` counts them. One brace closes it.
fn each_tap(code: &mut Code, form: (&Window, Way), at: &[String], other: &View) -> Result<Reach> {
    let taps = Vec::from_iter(form.0.iter().map(|_| code.name()));
    let mut flat = "0".to_owned();
    for (tap, WindowAxis { size, .. }) in taps.iter().zip(form.0) {
        put!(code, "for (int {tap} = 0; {tap} < {size}; {tap}++)");
        flat = format!("({flat} * {size} + {tap})");
    }
    put!(code, "{{\nconst int tap = {flat};");
    reach(code, form, taps, at, other)
}

/// A view of `[..., taps, positions...]` with an axis for each of the window's in place of `taps`.
pub(super) fn with_taps_apart(b: &mut Binder<'_>, patches: &View, window: &Window) -> View {
    let (mut shape, axis) = (patches.shape.clone(), patches.rank() - window.len() - 1);
    shape.splice(axis..=axis, window.iter().map(|own| own.size));
    b.reshaped(patches, &shape)
}

/// Copies what each tap reads of `x` to `patches`, which are `[..., taps..., positions...]`.
pub(super) fn unfold(
    b: &mut Binder<'_>,
    (window, fill): (&Window, f64),
    x: &View,
    patches: &View,
) -> Result<()> {
    let (mut code, taps) = (Code::default(), x.rank() - window.len()..x.rank());
    let mut at = code.thread_at(
        &patches.shape,
        &Vec::from_iter(patches.order().into_iter().filter(|axis| !taps.contains(axis))),
    );
    let reach = each_tap(&mut code, (window, Way::ToInput), &at, x)?;
    at.splice(taps, reach.taps);
    put!(
        code,
        "float x = {} ? {} : {};",
        reach.is_inside,
        code.element(x, &reach.there),
        code.float(fill)
    );
    put!(
        code,
        "{} = {};\n}}",
        code.place(patches, &at),
        scalar::cast("x", DType::F32, patches.dtype)
    );
    emit(b, "Unfold", code);
    Ok(())
}

/// Writes `addend` plus a `term` for each tap that leads into `other` to each element of `target`.
fn sum_of_taps(
    (window, way): (&Window, Way),
    [target, other]: [&View; 2],
    addend: Option<&View>,
    term: impl FnOnce(&mut Code, &Reach) -> String,
) -> Result<Code> {
    let mut code = Code::default();
    let at = code.thread_at(&target.shape, &target.order());
    put!(code, "float total = {};", addend.map_or("0".into(), |addend| code.element(addend, &at)));
    let reach = each_tap(&mut code, (window, way), &at, other)?;
    put!(code, "if ({}) total += {};\n}}", reach.is_inside, term(&mut code, &reach));
    put!(code, "{} = total;", code.place(target, &at));
    Ok(code)
}

/// The transpose of [`unfold`].
pub(super) fn fold(
    b: &mut Binder<'_>,
    window: &Window,
    patches: &View,
    addend: Option<&View>,
    target: &View,
) -> Result<()> {
    let lead = target.rank() - window.len();
    let positions =
        patches.permuted(&Vec::from_iter((0..lead).chain(target.rank()..patches.rank())));
    let code = sum_of_taps(
        (window, Way::ToOutput),
        [target, &positions],
        addend,
        |code, Reach { taps, there, .. }| {
            code.element(patches, &[&there[..lead], taps, &there[lead..]].concat())
        },
    )?;
    emit(b, "Fold", code);
    Ok(())
}

pub(super) fn max_pool(b: &mut Binder<'_>, window: &Window) -> Result<Vec<View>> {
    let (x, order, mut code) = (b.input(0), channels_last(window.len() + 2), Code::default());
    let (y, chosen) = (b.output_in(0, &order), b.output_in(1, &order));
    let at = code.thread_at(&y.shape, &order);
    code.line("float best = -INF;\nint chosen = 0;");
    let reach = each_tap(&mut code, (window, Way::ToInput), &at, &x)?;
    put!(code, "float x = {} ? {} : -INF;", reach.is_inside, code.element(&x, &reach.there));
    code.line("if (best == best && !(x <= best)) best = x, chosen = tap;\n}");
    put!(code, "{} = best, {} = chosen;", code.place(&y, &at), code.place(&chosen, &at));
    emit(b, "MaxPool", code);
    Ok(vec![y, chosen])
}

pub(super) fn max_pool_grad(b: &mut Binder<'_>, window: &Window) -> Result<View> {
    let (chosen, dy, dx) =
        (b.input(0), b.input(1), b.output_in(0, &channels_last(window.len() + 2)));
    let code =
        sum_of_taps((window, Way::ToOutput), [&dx, &dy], None, |code, Reach { there, .. }| {
            format!("{} == tap ? {} : 0", code.element(&chosen, there), code.element(&dy, there))
        })?;
    emit(b, "MaxPoolGrad", code);
    Ok(dx)
}

/// The layout of a depthwise weight, in which neighbouring threads read neighbouring channels.
pub(super) fn depthwise_order(rank: usize) -> Vec<usize> {
    (2..rank).chain([1, 0]).collect()
}

/// A depthwise convolution, or the gradient of its input.
pub(super) fn depthwise(b: &mut Binder<'_>, window: &Window, way: Way) -> Result<View> {
    let (x, w) = (b.input(0), b.input(1));
    let (addend, output) = product::addend_and_output(b, &channels_last(x.rank()));
    let code = sum_of_taps(
        (window, way),
        [&output, &x],
        addend.as_ref(),
        |code, Reach { taps, there, .. }| {
            let weight = [&[there[1].clone(), "0".into()], &taps[..]].concat();
            format!("{} * {}", code.element(&x, there), code.element(&w, &weight))
        },
    )?;
    emit(b, &format!("{} depthwise", b.node.op.name()), code);
    Ok(output)
}

/// A sum over `[channel, example, taps..., positions...]` that keeps the channel and the taps.
pub(super) fn depthwise_weight_grad(b: &mut Binder<'_>, window: &Window) -> Result<View> {
    window.iter().try_for_each(|axis| axis.pads.before.bound().map(drop))?;
    let (x, dy, rank) = (b.input(0), b.input(1), window.len() + 2);
    let dw = b.output_in(0, &depthwise_order(rank));
    let shape = [&[dy.shape[1], dy.shape[0]], &dw.shape[2..], &dy.shape[2..]].concat();
    let target = b.reshaped(&dw, &[dw.shape.clone(), vec![1; window.len()]].concat());
    let domain = Domain {
        shape: &shape,
        order: &Vec::from_iter((1..shape.len()).chain([0])),
        operands: &[],
    };
    emit_reduction(
        b,
        ("ConvWeightGrad depthwise", Reduction::Sum),
        domain,
        &[target],
        &|code, at| {
            let own = [&[at[1].clone(), at[0].clone()], &at[rank..]].concat();
            let reach = reach(code, (window, Way::ToInput), at[2..rank].into(), &own, &x)
                .expect("the pads are numbers");
            vec![format!(
                "{} ? {} * {} : 0",
                reach.is_inside,
                code.element(&x, &reach.there),
                code.element(&dy, &own)
            )]
        },
    );
    Ok(dw)
}
