//! The general passes. Each test gives a graph as text, runs only the passes that it names, and
//! compares the text that comes out.

mod support;

use insta::assert_snapshot;
use support::{after_autodiff, before_autodiff, nodes, only};
use whaam_compile::{KernelSet, MemoryStrategy};
use whaam_ir::{Graph, Node};

#[test]
fn views_merge_and_duplicates_go() {
    let text = r#"
        input %x: float32[b, 2, s, 4]
        %merged = Reshape(["2*b","s",4]) %x
        %swapped = Permute([0,2,1]) %merged
        %split = Reshape(["b",2,4,"s"]) %swapped
        %again = Permute([0,1,3,2]) %x
        %back = Permute([0,1,3,2]) %again
        return %split %again %back"#;
    assert_snapshot!(before_autodiff(&["merge-views", "merge-duplicates"], text), @r#"
    %1 = Permute([0,1,3,2]) %0
    return %1 %1 %0
    "#);
}

#[test]
fn a_transpose_is_found_behind_the_reshape_of_grouped_heads() {
    let text = r#"
        input %x: float32[b, 2, 3, s, 4]
        %heads = Reshape(["b",6,"s",4]) %x
        %merged = Reshape(["6*b","s",4]) %heads
        %swapped = Permute([0,2,1]) %merged
        %split = Reshape(["b",6,4,"s"]) %swapped
        %scrambled = Reshape(["b",6,"s",4]) %swapped
        return %split %scrambled"#;
    assert_snapshot!(before_autodiff(&["merge-views", "merge-duplicates"], text), @r#"
    %1 = Reshape(["6*b","s",4]) %0
    %2 = Permute([0,2,1]) %1
    %3 = Reshape(["b",6,"s",4]) %0
    %4 = Permute([0,1,3,2]) %3
    %5 = Reshape(["b",6,"s",4]) %2
    return %4 %5
    "#);
}

#[test]
fn arithmetic_moves_before_broadcasts_and_folds() {
    let text = r#"
        input %x: float32[n]
        %one = Const("float32[] 1")
        %ones = Broadcast(["n"]) %one
        %twos = Binary(Add) %ones %ones
        %square = Binary(Pow) %x %twos
        %y = Binary(Mul) %ones %square
        return %y"#;
    let passes = ["delay-broadcasts", "fold-constants", "simplify-arithmetic"];
    assert_snapshot!(before_autodiff(&passes, text), @r#"
    %1 = Binary(Mul) %0 %0
    return %1
    "#);
}

#[test]
fn gelu_is_recognised_only_with_its_own_constants() {
    let text = r#"
        input %x: float32[]
        %root = Const("float32[] 1.4142135")
        %one = Const("float32[] 1")
        %half = Const("float32[] 0.5")
        %scaled = Binary(Div) %x %root
        %erf = Unary(Erf) %scaled
        %gate = Binary(Add) %erf %one
        %gated = Binary(Mul) %x %gate
        %y = Binary(Mul) %gated %half
        return %y"#;
    assert_snapshot!(before_autodiff(&["recognize-activations"], text), @r#"
    %1 = Call(Activation(Gelu)) %0
    return %1
    "#);

    let near_miss = text.replace("1.4142135", "1.41");
    assert!(!before_autodiff(&["recognize-activations"], &near_miss).contains("Gelu"));
}

#[test]
fn pooling_goes_before_a_relu() {
    let text = "
        input %x: float32[n, 3, 8]
        %relu = Call(Activation(Relu)) %x
        %y %taps = Call(MaxPool([(size:2,stride:2,dilation:1,pads:(0,0))])) %relu
        return %y";
    assert_snapshot!(before_autodiff(&["pool-first"], text), @r#"
    %1 %2 = Call(MaxPool([(size:2,stride:2,dilation:1,pads:(0,0))])) %0
    %3 = Call(Activation(Relu)) %1
    return %3
    "#);
}

#[test]
fn a_tied_table_gets_one_gradient_buffer() {
    let text = r#"
        input %h: float32[4, n]
        input %dy: float32[n, 9]
        input %ids: int64[n]
        input %rows: float32[n, 4]
        %product = MatMul(None) %h %dy
        %dense = Permute([1,0]) %product
        %zero = Const("float32[] 0")
        %zeros = Broadcast([9,4]) %zero
        %sparse = ScatterAdd(0) %zeros %ids %rows
        %sum = Binary(Add) %dense %sparse
        return %sum"#;
    assert_snapshot!(after_autodiff(&["absorb-matmul-views", "accumulate"], text), @r#"
    %4 = Permute([1,0]) %1
    %5 = Permute([1,0]) %0
    %6 = MatMul(None) %4 %5
    %7 = ScatterAdd(0) %6 %2 %3
    return %7
    "#);
}

#[test]
fn a_composite_without_a_kernel_is_decomposed_and_fused() {
    let text = "
        input %x: float32[]
        %y = Call(Activation(Silu)) %x
        return %y";
    assert_snapshot!(after_autodiff(&["fuse-elementwise"], text), @r#"
    %1 = Const("float32[] 1.0")
    %2 = Const("float32[] 1.0")
    %3 = Fused %0 %1 %2 {
      input %0: float32[]
      input %1: float32[]
      input %2: float32[]
      %3 = Unary(Neg) %0
      %4 = Unary(Exp) %3
      %5 = Binary(Add) %4 %1
      %6 = Binary(Div) %2 %5
      %7 = Binary(Mul) %0 %6
      return %7
    }
    return %3
    "#);
}

/// A device whose fused kernels can write several results.
struct SeveralOutputs;

impl KernelSet for SeveralOutputs {
    fn has_kernel(&self, _: &Graph, _: &Node) -> bool {
        true
    }

    fn generates_kernels(&self) -> bool {
        true
    }
}

#[test]
fn a_stored_value_joins_its_first_reader_unless_that_would_be_a_cycle() {
    let fused = |second_factor: &str| {
        let text = format!(
            "input %x: float32[2, 2]
            %exp = Unary(Exp) %x
            %square = MatMul(None) %x %x
            %squared_exp = MatMul(None) %exp %exp
            %y = Binary(Mul) %exp {second_factor}
            return %y %exp"
        );
        let graph = text.parse().unwrap();
        let strategy = MemoryStrategy::default();
        nodes(&only(&["fuse-elementwise"]).lower(&graph, &SeveralOutputs, &strategy, 1).unwrap())
    };
    assert_snapshot!(fused("%square"), @r#"
    %1 = MatMul(None) %0 %0
    %2 %3 = Fused %0 %1 {
      input %0: float32[2, 2]
      input %1: float32[2, 2]
      %2 = Unary(Exp) %0
      %3 = Binary(Mul) %2 %1
      return %3 %2
    }
    return %2 %3
    "#);
    assert!(!fused("%squared_exp").contains("Fused"));
}

#[test]
fn a_guard_against_nan_joins_its_softmax() {
    let text = r#"
        input %x: float32[2]
        %p = Call(Softmax) %x
        %same = Binary(Equal) %p %p
        %nan = Unary(Not) %same
        %zero = Const("float32[] 0")
        %zeros = Broadcast([2]) %zero
        %y = Select %nan %zeros %p
        return %y"#;
    assert_snapshot!(before_autodiff(&["simplify-arithmetic", "guard-softmax"], text), @r#"
    %1 = Call(GuardedSoftmax) %0
    return %1
    "#);
}
