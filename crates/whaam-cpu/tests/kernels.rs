//! Every kernel, on every instruction set of this machine, against the reference on odd shapes.

mod support;

#[test]
fn tuned_kernels_equal_the_reference() {
    std::thread::scope(|scope| {
        for family in whaam_selftest::TUNED {
            let check = || {
                for (graph, inputs) in family.cases().0 {
                    support::check_graph(3e-6, &graph, &inputs);
                }
            };
            std::thread::Builder::new().name(family.name()).spawn_scoped(scope, check).unwrap();
        }
    });
}
