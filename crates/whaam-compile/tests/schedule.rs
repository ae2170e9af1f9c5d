//! The order that the scheduler gives nodes. Each graph is written in an order that would be worse.

mod support;

use insta::assert_snapshot;
use support::{nodes, scheduled};

#[test]
fn an_update_waits_for_its_readers_and_for_every_check() {
    let text = "
        input %ids: int64[2]
        input %w: float32[3, 3]
        %next = Unary(Neg) %w
        %view = Permute([1,0]) %w
        %checked = CheckIndex(len:3,kind:Position) %ids
        %rows = Gather(0) %view %checked
        return %rows %next";
    let schedule = scheduled(text, 1);
    assert_eq!(schedule.commit, 2);
    assert_snapshot!(nodes(&schedule.graph), @r#"
    %2 = Permute([1,0]) %1
    %3 = CheckIndex(len:3,kind:Position) %0
    %4 = Gather(0) %2 %3
    %5 = Unary(Neg) %1
    return %4 %5
    "#);
}

#[test]
fn a_variable_is_read_before_its_next_value_is_computed_over_it() {
    let text = "
        input %a: float32[2]
        input %b: float32[2]
        %next_a = Unary(Neg) %b
        %old_a = Unary(Exp) %a
        return %old_a %next_a %a";
    let schedule = scheduled(text, 2);
    assert_snapshot!(nodes(&schedule.graph), @r#"
    %2 = Unary(Exp) %0
    %3 = Unary(Neg) %1
    return %2 %3 %0
    "#);
}

#[test]
fn a_node_that_frees_memory_runs_first() {
    let text = "
        input %x: float32[99]
        %a = Unary(Exp) %x
        %b = Unary(Sin) %x
        %small_b = SumTo([]) %b
        %small_a = SumTo([]) %a
        return %small_a %small_b";
    let schedule = scheduled(text, 0);
    assert_snapshot!(nodes(&schedule.graph), @r#"
    %1 = Unary(Exp) %0
    %2 = SumTo([]) %1
    %3 = Unary(Sin) %0
    %4 = SumTo([]) %3
    return %2 %4
    "#);
}
