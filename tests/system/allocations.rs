//! Once it is warm, the Rust client allocates nothing for an operation through shared memory.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    hint::black_box,
};

use muster::{Buffer, Group, Reduction::Sum};

use crate::harness::{Cluster, until};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

/// The system's allocator, with a count for each thread.
struct Counting;

// SAFETY: every call goes to `System` unchanged, and the count needs no allocation or destructor.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    // The default would touch every page of the other tests' large buffers.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The allocations in `rounds` allreduces of the buffer, and the buffer.
fn count<B: Buffer<Item = u32>>(group: &Group, mut data: B, blocking: bool, rounds: usize) -> (u64, B) {
    let before = ALLOCATIONS.get();
    for _ in 0..rounds {
        data.elements().fill(1);
        if blocking {
            group.allreduce(data.elements(), Sum).unwrap();
        } else {
            data = group.iallreduce(data, Sum).unwrap().wait().unwrap();
        }
        assert_eq!(data.elements()[0] as usize, group.size());
    }
    (ALLOCATIONS.get() - before, data)
}

fn assert_steady(group: &Group, mut data: impl Buffer<Item = u32>, memory: &str) {
    let len = data.elements().len();
    for blocking in [true, false] {
        if len < 10_000 {
            // Until the daemon has taken the first batch of its copies, they take more and more of the arena.
            data = count(group, data, blocking, 600).1;
        }
        // Timing decides when a link gains a connection or needs another spare buffer, which it then keeps.
        let mut allocations = [0];
        for _ in 0..4 {
            (allocations[0], data) = count(group, data, blocking, 40);
            group.allreduce(&mut allocations, Sum).unwrap();
            if allocations == [0] {
                break;
            }
        }
        assert_eq!(allocations, [0], "{len} elements in {memory}, blocking: {blocking}");
    }
}

#[test]
fn a_warm_allreduce_allocates_nothing_on_one_node_or_two() {
    let before = ALLOCATIONS.get();
    drop(black_box(Box::new(0)));
    assert_eq!(ALLOCATIONS.get(), before + 1, "the allocator must count");

    let cluster = Cluster::start(2);
    for placement in [[0, 0], [0, 1]] {
        cluster.job(&placement).argument(placement[1] > 0).run(|world| {
            until("a group of two nodes has its direct link", || {
                world.barrier().unwrap();
                (world.direct_calls() > 0) == world.argument::<bool>()
            });
            for len in [2, 4096, 300_000] {
                assert_steady(world, vec![0_u32; len], "ordinary memory");
                assert_steady(world, world.alloc::<u32>(len).unwrap(), "the arena");
            }
        });
    }
}
