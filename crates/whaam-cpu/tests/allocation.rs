//! No kernel of a training step allocates. The test counts the allocations of the whole process, so it
//! has this binary to itself.

mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use support::{best_isa, runtime};
use whaam_compile::Passes;
use whaam_selftest::training::{Run, images};
use whaam_train::Rule;

struct CountingAllocator;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Counts what one step of a model with this many layers allocates.
fn allocations_per_step(layers: usize) -> usize {
    let run = Run::new(images(layers), Rule::AdamW).unwrap();
    let engine = runtime(run.program.clone(), best_isa(), 1, &Passes::default());
    let count_step = || {
        let before = ALLOCATIONS.load(Ordering::Relaxed);
        run.step(&engine).unwrap();
        ALLOCATIONS.load(Ordering::Relaxed) - before
    };
    // The first step also makes the plan and the arena.
    count_step();
    // The test harness may allocate on its own thread meanwhile.
    count_step().min(count_step())
}

/// What remains is the checking of the inputs, and the tensors that the caller gets.
#[test]
fn allocations_do_not_grow_with_the_model() {
    assert_eq!(allocations_per_step(1), allocations_per_step(6));
    assert!(allocations_per_step(1) < 40);
}
