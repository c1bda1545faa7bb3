//! As workloads/callers.c, in a task on tokio's worker threads.
//!
//! usage: tokio-callers SCENE FAULTS
//!        tokio-callers blocking TIMES   among many quick polls, some block their worker

#![expect(unsafe_code, reason = "system calls")]

use std::hint::black_box;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};

const PAGE: usize = 4096;
const PAGES: usize = 256;

type Scene = fn(usize);

static PENDING: AtomicUsize = AtomicUsize::new(0);

#[inline(never)]
fn leaf(page: usize) {
    // SAFETY: the page is one of `Pages`, which stay mapped.
    unsafe { AtomicU8::from_ptr(page as *mut u8) }.store(1, Ordering::Relaxed);
}

/// A use of `black_box` after a call keeps the call from becoming a jump.
#[inline(never)]
fn descend(page: usize, depth: u32) {
    if depth > 1 {
        descend(page, depth - 1);
    } else {
        leaf(page);
    }
    black_box(depth);
}

#[inline(never)]
fn roomy(page: usize) {
    let room = black_box([1u8; 100_000]);
    leaf(page);
    black_box(&room);
}

extern "C" fn handler(number: i32) {
    leaf(PENDING.load(Ordering::Relaxed));
    black_box(number);
}

#[inline(never)]
fn signalled(page: usize) {
    PENDING.store(page, Ordering::Relaxed);
    // SAFETY: the handler only stores a byte.
    black_box(unsafe { libc::raise(libc::SIGUSR1) });
}

#[inline(never)]
fn wanted<Page>(play: fn(Page), page: Page) {
    play(page);
    black_box(1);
}

#[inline(never)]
fn other(play: Scene, page: usize) {
    play(page);
    black_box(2);
}

#[inline(always)]
fn tucked_in<Page>(play: fn(Page), page: Page) {
    play(page);
    black_box(3);
}

struct Pages {
    address: usize,
    taken: usize,
}

impl Pages {
    fn at(address: usize) -> Self {
        let (protection, flags) = (
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE,
        );
        // SAFETY: the call replaces no mapping.
        let mapped = unsafe { libc::mmap(address as _, PAGES * PAGE, protection, flags, -1, 0) };
        assert_eq!(mapped as usize, address);
        Self { address, taken: 0 }
    }

    fn fresh(&mut self) -> usize {
        if self.taken.is_multiple_of(PAGES) {
            // SAFETY: nothing reads the pages.
            unsafe { libc::madvise(self.address as _, PAGES * PAGE, libc::MADV_DONTNEED) };
        }
        self.taken += 1;
        self.address + (self.taken - 1) % PAGES * PAGE
    }
}

#[inline(never)]
fn block_executor() {
    std::thread::sleep(std::time::Duration::from_millis(80));
    black_box(4);
}

async fn block_now_and_then(times: u32) {
    for _ in 0..times {
        for _ in 0..200 {
            tokio::spawn(async {}).await.unwrap();
        }
        block_executor();
    }
}

async fn work(scene: String, faults: u32) {
    if scene == "blocking" {
        return block_now_and_then(faults).await;
    }
    let play: Scene = match &scene[..] {
        "leaf" | "inlined" => leaf,
        "deep" => |page| descend(page, 1000),
        "roomy" => roomy,
        "signal" => signalled,
        _ => panic!("no such scene"),
    };
    let (mut first, mut second) = (Pages::at(0x2000_0000_0000), Pages::at(0x3000_0000_0000));
    for _ in 0..faults {
        if scene == "inlined" {
            tucked_in(play, first.fresh());
        } else {
            wanted(play, first.fresh());
        }
        (0..3).for_each(|_| other(play, second.fresh()));
        tokio::task::yield_now().await;
    }
}

fn main() {
    let [_, scene, faults] = Vec::from_iter(std::env::args()).try_into().unwrap();
    // SAFETY: the handler only stores a byte.
    unsafe { libc::signal(libc::SIGUSR1, handler as *const () as libc::sighandler_t) };
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
    runtime.block_on(runtime.spawn(work(scene, faults.parse().unwrap()))).unwrap();
}
