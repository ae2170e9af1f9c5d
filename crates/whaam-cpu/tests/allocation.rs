//! No kernel of a training step allocates.

mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use support::runtime;
use whaam_compile::Passes;
use whaam_cpu::Isa;
use whaam_selftest::training::{Run, images};
use whaam_train::Rule;

struct Counting;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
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
static ALLOCATOR: Counting = Counting;

/// Counts what one step of a model with this many layers allocates.
fn allocations(layers: usize) -> usize {
    let run = Run::new(images(layers), Rule::AdamW).unwrap();
    let engine = runtime(run.program.clone(), Isa::available()[0], 1, &Passes::default());
    let count = || {
        let before = ALLOCATIONS.load(Ordering::Relaxed);
        run.step(&engine).unwrap();
        ALLOCATIONS.load(Ordering::Relaxed) - before
    };
    count();
    // The test harness may allocate on its own thread meanwhile.
    count().min(count())
}

/// What remains is the checking of the inputs, and the tensors that the caller gets.
#[test]
fn allocations_do_not_grow_with_the_model() {
    assert_eq!(allocations(1), allocations(6));
    assert!(allocations(1) < 40);
}
