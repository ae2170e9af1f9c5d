//! The ways in which recurrent layers avoid copies, against the reference interpreter.

mod support;

use support::{TOLERANCE, assert_close, check, run, runtime};
use whaam_compile::Passes;
use whaam_cpu::Isa;
use whaam_ir::Composite;
use whaam_runtime::Engine;
use whaam_selftest::{graph_of, program_with_state, randoms};

#[test]
fn a_frozen_recurrent_weight_is_packed_once_if_each_gate_starts_at_a_tile() {
    for (batch, hidden, is_packed) in [(1, 128, true), (7, 64, true), (2, 72, false)] {
        let feeds = randoms(&[&[3, batch, 4 * hidden], &[batch, hidden]]);
        // ONNX stores a weight for each direction.
        let weights = randoms(&[&[1, 4 * hidden, hidden], &[3 * hidden, hidden]]);
        let inputs = [&feeds[..], &weights].concat();
        let graph = graph_of(&inputs, |builder, inputs| {
            let &[x, h0, of_lstm, of_gru] = inputs else { unreachable!() };
            // Small states keep the gates from saturating.
            let h0 = h0 * 0.1;
            let [hs, cs] = builder.ops(Composite::Lstm, &[x, of_lstm.layer(0, 0), h0, h0]);
            vec![hs, cs, builder.op(Composite::Gru, &[x, of_gru, h0])]
        });
        let want = whaam_reference::run(&graph, &inputs).unwrap();

        for isa in Isa::available() {
            let plain = program_with_state(&graph, &weights);
            let mut frozen = plain.clone();
            for slot in &mut frozen.state {
                slot.is_frozen = true;
            }
            let engine = runtime(frozen, isa, 3, &Passes::default());
            let got = run(&engine, &feeds);
            // Weights of this size magnify each step's rounding errors in the next.
            assert_close(&got, &want, 1e-4, isa.name());
            assert!(got == run(&runtime(plain, isa, 1, &Passes::default()), &feeds));
            for slot in 0..weights.len() {
                assert_eq!(engine.read_state(slot).is_err(), is_packed);
            }
            let names = support::kernel_names(&engine, &feeds);
            assert!(!names.contains(&"Unpack".to_string()), "{names:?}");
        }
    }
}

#[test]
fn gradients_of_states_are_read_through_their_strides() {
    let [steps, batch, hidden] = [4, 5, 19];
    let inputs = randoms(&[
        &[steps, batch, 4 * hidden],
        &[steps, batch, hidden],
        &[batch, hidden],
        &[4 * hidden, hidden],
        &[batch, steps + 1, hidden],
        &[batch, 1],
    ]);
    let names = check(TOLERANCE, &inputs, |builder, inputs| {
        let &[gates, cs, c0, recurrence, batch_first, column] = inputs else { unreachable!() };
        let transposed = batch_first.narrow(1, 1, steps).permute(&[1, 0, 2]);
        let repeated = column.broadcast(&cs.shape());
        let mut outputs = Vec::new();
        for [dhs, dcs] in [[transposed, cs.zeros_like()], [transposed.flip(0), repeated]] {
            let operands = [dhs, dcs, gates, cs, c0, recurrence];
            outputs.extend(builder.ops::<3>(Composite::LstmGrad, &operands));
        }
        outputs
    });
    // One copy is of the flipped gradient, and two are of the rows that repeat.
    assert_eq!(names.iter().filter(|name| *name == "Copy").count(), 3, "{names:?}");
}
