//! Like the workload `allocations`, with Rust's collections.

use std::hint::black_box;
use std::sync::mpsc;
use std::{env, mem, thread};

#[inline(never)]
fn forgets_some(scale: usize) -> [usize; 2] {
    for index in 0..50 * scale {
        let block = black_box(Box::new([0u8; 400]));
        if index % 50 == 0 {
            mem::forget(block);
        }
    }
    [20_000 * scale, 400 * scale]
}

#[inline(never)]
fn reserves(scale: usize) -> [usize; 2] {
    for _ in 0..scale {
        let mut numbers = black_box(vec![0u64; 10]);
        numbers.reserve_exact(40);
        mem::forget(black_box(numbers));
    }
    [480 * scale, 400 * scale]
}

#[inline(never)]
fn makes_a_message() -> String {
    black_box(String::with_capacity(1000))
}

fn main() {
    let scale = env::args().nth(1).unwrap().parse().unwrap();
    let (sender, receiver) = mpsc::sync_channel(100);
    let consumer = thread::spawn(move || receiver.into_iter().count());
    (0..scale).for_each(|_| sender.send(makes_a_message()).unwrap());
    drop(sender);
    for (name, [allocated, in_use]) in [
        ("makes_a_message", [1000 * consumer.join().unwrap(), 0]),
        ("forgets_some", forgets_some(scale)),
        ("reserves", thread::spawn(move || reserves(scale)).join().unwrap()),
    ] {
        println!("allocations::{name} {allocated} {in_use}");
    }
}
