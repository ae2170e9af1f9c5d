//! The mechanisms of `docs/mechanisms.md`, and the passes that save memory, with text in and text out.

mod support;

use insta::assert_snapshot;
use support::{after_autodiff, before_autodiff, lowered, nodes, only, program};
use whaam_compile::{MemoryStrategy, Recompute};
use whaam_ir::{Builder, Graph};

/// The graph that differentiates the first output of `text` by its last `count` inputs.
///
/// It takes that output's gradient and then the inputs of `text`. It gives the other outputs of
/// `text`, and then the gradients.
fn gradients(text: &str, count: usize) -> Graph {
    let forward: Graph = text.parse().unwrap();
    let builder = Builder::default();
    let seed = builder.input(forward.ty(forward.outputs[0]).clone());
    let inputs = builder.inputs_like(&forward);
    let mut outputs = builder.inline(&forward, &inputs).unwrap();

    let differentiated = outputs.remove(0);
    let variables = &inputs[inputs.len() - count..];
    let gradients =
        whaam_train::backpropagate(&builder, &[(differentiated, seed)], variables).unwrap();
    outputs.extend(gradients.into_iter().flatten());

    let graph = builder.finish(&outputs).unwrap();
    graph.sliced(&graph.outputs)
}

#[test]
fn both_gradients_of_a_matmul_are_matmuls_that_inherit_its_split() {
    let text = "
        input %x: float32[b, c, s, 4]
        input %w: float32[4, 6]
        %y = MatMul(Some(Columns,2)) %x %w
        return %y";
    assert_snapshot!(nodes(&gradients(text, 2)), @r#"
    %3 = Reshape(["b*c*s",4]) %1
    %4 = Permute([1,0]) %3
    %5 = Reshape(["b*c*s",6]) %0
    %6 = MatMul(Some(Columns,2)) %4 %5
    %7 = Permute([1,0]) %2
    %8 = MatMul(Some(Depth,2)) %0 %7
    return %8 %6
    "#);
}

#[test]
fn a_matmul_split_by_depth_accumulates() {
    let text = "
        input %x: float32[3, 4]
        input %w: float32[4, 6]
        %y = MatMul(Some(Depth,2)) %x %w
        return %y";
    assert_snapshot!(after_autodiff(&["split-matmuls"], text), @r#"
    %2 = Slice(axis:1,start:0,len:2,step:1) %0
    %3 = Slice(axis:0,start:0,len:2,step:1) %1
    %4 = MatMul(None) %2 %3
    %5 = Slice(axis:1,start:2,len:2,step:1) %0
    %6 = Slice(axis:0,start:2,len:2,step:1) %1
    %7 = MatMul(None) %5 %6 %4
    return %7
    "#);
}

#[test]
fn where_selects_its_gradients_and_sums_them_back() {
    let text = "
        input %c: bool[2, 3]
        input %x: float32[2, 3]
        input %y: float32[3]
        %wide = Broadcast([2,3]) %y
        %z = Select %c %x %wide
        return %z";
    assert_snapshot!(nodes(&gradients(text, 2)), @r#"
    %4 = Const("float32[] 0.0")
    %5 = Broadcast([2,3]) %4
    %6 = Select %1 %0 %5
    %7 = Const("float32[] 0.0")
    %8 = Broadcast([2,3]) %7
    %9 = Select %1 %8 %0
    %10 = SumTo([3]) %9
    return %6 %10
    "#);
}

#[test]
fn the_gradients_of_two_windows_share_one_buffer() {
    let text = "
        input %i: int64[1]
        input %j: int64[1]
        input %x: float32[99]
        %a = DynamicSlice(axes:[0],sizes:[2]) %x %i
        %b = DynamicSlice(axes:[0],sizes:[2]) %x %j
        %y = Binary(Add) %a %b
        return %y";
    assert_snapshot!(lowered(&gradients(text, 1), &["accumulate"], MemoryStrategy::default(), 0), @r#"
    %4 = Const("float32[] 0.0")
    %5 = Broadcast([99]) %4
    %6 = DynamicUpdate(axes:[0],combine:Add,overlaps:true) %5 %2 %0
    %7 = DynamicUpdate(axes:[0],combine:Add,overlaps:true) %6 %1 %0
    return %7
    "#);
}

const TIED: &str = "
    input %ids: int64[n]
    input %w: float32[4, 6]
    %table = Permute([1,0]) %w
    %rows = Gather(0) %table %ids
    %y = MatMul(Some(Columns,2)) %rows %w
    return %y";

#[test]
fn a_tied_lookup_reads_the_weight_itself_in_the_matmuls_blocks() {
    assert_snapshot!(before_autodiff(&["tied-gather"], TIED), @r#"
    %2 = Gather(1) %1 %0
    %3 = Permute([1,0]) %2
    %4 = MatMul(Some(Columns,2)) %3 %1
    return %4
    "#);
    let direct = only(&["tied-gather"]).prepare(program(TIED, 0)).unwrap().graph;
    let split = lowered(&direct, &["split-matmuls"], MemoryStrategy::default(), 0);
    // The lookup ends at %12. The pieces of the matmul follow.
    let (lookup, _matmul) = split.split_once("\n%13").unwrap();
    assert_snapshot!(lookup, @r#"
    %2 = Slice(axis:1,start:0,len:3,step:1) %1
    %3 = Dims(shape:[],values:[0])
    %4 = Broadcast(["n"]) %3
    %5 = Binary(Sub) %0 %4
    %6 = Gather(1) %2 %5
    %7 = Slice(axis:1,start:3,len:3,step:1) %1
    %8 = Dims(shape:[],values:[3])
    %9 = Broadcast(["n"]) %8
    %10 = Binary(Sub) %0 %9
    %11 = Gather(1) %7 %10
    %12 = Binary(Add) %6 %11
    "#);
}

const LAYERS: &str = "
    input %x: float32[4, 8]
    input %w: float32[8, 8]
    %a = MatMul(None) %x %w
    %b = Unary(Sin) %a
    %c = MatMul(None) %b %w
    return %c %c";

#[test]
fn a_cheap_activation_is_recomputed_just_before_its_reader() {
    let strategy =
        MemoryStrategy { recompute: Recompute::Blocks { eighths: 0 }, ..MemoryStrategy::default() };
    assert_snapshot!(lowered(&gradients(LAYERS, 1), &["merge-duplicates"], strategy, 2), @r#"
    %3 = MatMul(None) %1 %2
    %4 = Unary(Sin) %3
    %5 = MatMul(None) %4 %2
    %6 = Unary(Sin) %3
    %7 = Permute([1,0]) %6
    %8 = MatMul(None) %7 %0
    %9 = Permute([1,0]) %2
    %10 = MatMul(None) %0 %9
    %11 = Unary(Cos) %3
    %12 = Binary(Mul) %10 %11
    %13 = Permute([1,0]) %1
    %14 = MatMul(None) %13 %12
    %15 = Binary(Add) %8 %14
    return %5 %15
    "#);
}

#[test]
fn micro_batches_accumulate_a_weights_gradient() {
    let text = "
        input %x: float32[4, 8]
        input %w: float32[8, 8]
        %y = MatMul(None) %x %w
        %t = Permute([1,0]) %x
        %dw = MatMul(None) %t %y
        return %dw";
    let strategy = MemoryStrategy { micro_batches: 2, ..MemoryStrategy::default() };
    assert_snapshot!(lowered(&text.parse().unwrap(), &["accumulate"], strategy, 1), @r#"
    %2 = Permute([1,0]) %0
    %3 = Slice(axis:0,start:0,len:2,step:1) %0
    %4 = MatMul(None) %3 %1
    %5 = Slice(axis:1,start:0,len:2,step:1) %2
    %6 = MatMul(None) %5 %4
    %7 = Slice(axis:0,start:2,len:2,step:1) %0
    %8 = MatMul(None) %7 %1
    %9 = Slice(axis:1,start:2,len:2,step:1) %2
    %10 = MatMul(None) %9 %8 %6
    return %10
    "#);
}
