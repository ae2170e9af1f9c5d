//! The text form, binding and the verifier.

use whaam_ir::{Bindings, Dim, ErrorKind, Graph};

const BRANCHING: &str = r#"input %0: float32[n, 4]
input %1: bool[]
%2 = Const("float32[4] 0.1 -2.0 inf 3e-20") : float32[4]
%3 = Broadcast(["n",4]) %2 : float32[n, 4]
%4 = If %1 %0 %3 {
  input %0: float32[n, 4]
  input %1: float32[n, 4]
  %2 = Binary(Add) %0 %1 : float32[n, 4]
  return %2
} {
  input %0: float32[n, 4]
  input %1: float32[n, 4]
  return %1
} : float32[n, 4]
%5 = Slice(axis:0,start:1,len:"n-1",step:1) %4 : float32[n-1, 4]
%6 = Reshape([2,"2*n-2"]) %5 : float32[2, 2*n-2]
return %6
"#;

fn bound(rows: i64) -> whaam_ir::Result<Graph> {
    let mut bindings = Bindings::default();
    bindings.bind(Dim::symbol("n"), rows);
    BRANCHING.parse::<Graph>()?.bound(&mut bindings)
}

#[test]
fn text_survives_a_round_trip() {
    let graph: Graph = BRANCHING.parse().unwrap();
    graph.verify().unwrap();
    assert_eq!(graph.to_string(), BRANCHING);
}

#[test]
fn binding_gives_numbers_or_blames_the_input() {
    let graph = bound(5).unwrap();
    assert_eq!(graph.ty(graph.outputs[0]).sizes().unwrap(), [2, 8]);
    assert_eq!(bound(0).unwrap_err().kind(), ErrorKind::Input);
}

#[test]
fn type_rules_name_what_they_found() {
    let text =
        "input %a: float32[2, 3]\ninput %b: float32[4, 5]\n%c = MatMul(None) %a %b\nreturn %c";
    let message = text.parse::<Graph>().unwrap_err().to_string();
    assert!(message.contains("cannot multiply float32[2, 3] by float32[4, 5]"), "{message}");
}

#[test]
fn the_verifier_catches_a_read_before_its_definition() {
    let graph: Graph = BRANCHING.parse().unwrap();
    let broken = graph.reordered(&[1, 0, 2, 3, 4], &graph.outputs);
    assert!(broken.verify().unwrap_err().to_string().contains("read before it is defined"));
}
