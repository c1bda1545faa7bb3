//! As `workloads/requests.c`, in Rust.

use std::hint::black_box;
use std::thread;
use std::time::Duration;

const REGIONS: [usize; 2] = [0x3000_0000_0000, 0x2000_0000_0000];
const REGION_BYTES: usize = 1 << 24;

unsafe extern "C" {
    fn mmap(at: usize, len: usize, protection: i32, flags: i32, file: i32, offset: i64) -> usize;
    fn madvise(at: usize, len: usize, advice: i32) -> i32;
}

struct Shop<T> {
    page: usize,
    sum: T,
}

impl<T> Shop<T> {
    #[inline(always)]
    fn touch(&mut self, is_wanted: bool) {
        self.page += 1;
        // SAFETY: `main` has mapped the page.
        unsafe {
            ((REGIONS[usize::from(is_wanted)] + 4096 * self.page) as *mut u8).write_volatile(1)
        };
    }

    #[inline(never)]
    fn handle(&mut self, is_slow: bool) -> usize {
        self.touch(is_slow);
        if is_slow {
            slow_path();
        }
        self.touch(is_slow);
        self.page
    }
}

#[inline(never)]
fn slow_path() {
    thread::sleep(Duration::from_millis(300));
    black_box(());
}

fn serve(thread: usize) -> usize {
    let mut shop = Shop { page: thread * 320, sum: 0usize };
    for turn in 0..40 {
        shop.sum = shop.sum.wrapping_mul(31).wrapping_add(shop.handle(black_box(turn % 20 == 10)));
        shop.touch(false);
        thread::sleep(Duration::from_millis(1));
    }
    shop.sum
}

fn main() {
    for region in REGIONS {
        // SAFETY: nothing else lies there. The mapping is private, anonymous, fixed and of small pages.
        unsafe {
            assert_eq!(
                (mmap(region, REGION_BYTES, 3, 0x32, -1, 0), madvise(region, REGION_BYTES, 15)),
                (region, 0)
            )
        };
    }
    let threads = Vec::from_iter((0..8).map(|thread| thread::spawn(move || serve(thread))));
    println!("{:x}", threads.into_iter().fold(0, |all, thread| all ^ thread.join().unwrap()));
}
