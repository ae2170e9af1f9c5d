//! Every kernel against the reference interpreter, on every instruction set of this machine. The cases
//! are those of `whaam selftest`, whose odd shapes reach the edges of tiles and vectors.

mod support;

use whaam_selftest::TUNED;

#[test]
fn tuned_kernels_equal_the_reference() {
    std::thread::scope(|scope| {
        for family in TUNED {
            let check_family = || {
                for (graph, inputs) in family.cases().0 {
                    support::check_graph(support::TOLERANCE, &graph, &inputs);
                }
            };
            // A panic shows its thread's name, and so the family that failed.
            let thread = std::thread::Builder::new().name(family.name());
            thread.spawn_scoped(scope, check_family).unwrap();
        }
    });
}
