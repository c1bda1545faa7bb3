//! Flushes the kernel's histograms, turning each cell into a merged sample. See
//! `recorder_common::aggregate`.

use std::mem::offset_of;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::BytesMut;
use recorder_common::aggregate::{Cell, Histogram};
use recorder_common::kernel::CpuState;
use recorder_common::waits::State;
use zerocopy::FromBytes;

use super::objects::TrimFrames;
use super::{KernelFilter, state};
use crate::format::events::Event;
use crate::format::merged::Merged;
use crate::format::note::{Cut, Marks};
use crate::format::record::Mode;
use crate::format::sample::marker;
use crate::format::{Pid, Tid};

/// Far longer than a CPU takes to make its stores visible.
const STORE_VISIBILITY_DELAY: Duration = Duration::from_micros(50);

impl KernelFilter {
    /// Switches each CPU to its other histogram, writes a sample for each cell of the one that was
    /// being filled, and clears that one.
    #[expect(unsafe_code, reason = "memory shared with the kernel")]
    pub fn flush_histograms(&self, event: &Event, out: &mut BytesMut) {
        let Some(memory) = &self.histograms else { return };
        let word = |cpu, offset| state(&self.states, cpu, offset);
        let flip = |cpu| word(cpu, offset_of!(CpuState, half)).fetch_xor(1, Ordering::SeqCst);
        let filled: Vec<_> =
            self.sampled_cpus.iter().map(|cpu| (cpu, flip(cpu) as usize)).collect();
        std::thread::sleep(STORE_VISIBILITY_DELAY);
        for cpu in self.sampled_cpus.iter() {
            let sequence = || word(cpu, offset_of!(CpuState, sequence)).load(Ordering::Acquire);
            let seen = sequence();
            while seen % 2 == 1 && sequence() == seen {
                std::thread::yield_now();
            }
        }
        // The program has no memory barrier, so on aarch64 the change of `sequence` can become
        // visible before its stores to the histogram do.
        std::thread::sleep(STORE_VISIBILITY_DELAY);
        for (index, (cpu, half)) in filled.into_iter().enumerate() {
            let start = (2 * index + half) * size_of::<Histogram>();
            // SAFETY: every run of the program that was filling this histogram has ended.
            let bytes = unsafe { memory.bytes(start..start + size_of::<Histogram>()) };
            let Ok(histogram @ Histogram { cells_used: 1.., .. }) =
                Histogram::ref_from_bytes(bytes)
            else {
                continue;
            };
            for cell in histogram.cells.iter().take(histogram.cells_used as usize) {
                put_sample(
                    out,
                    event,
                    cpu,
                    cell,
                    &histogram.frames,
                    self.trim_kernel_frames.as_ref(),
                );
            }
            for offset in (0..offset_of!(Histogram, cells)).step_by(8) {
                memory.word(start + offset).store(0, Ordering::Release);
            }
        }
    }
}

fn put_sample(
    out: &mut BytesMut,
    event: &Event,
    cpu: u32,
    cell: &Cell,
    frames: &[u64],
    trim: Option<&TrimFrames>,
) {
    // Once the hook's frames are trimmed, a stack's length no longer shows that it reached the
    // limit.
    let is_cut = trim.is_some() && usize::from(cell.depth) == event.attr.frame_limit();
    let merged = Merged {
        id: event.ids[0],
        mode: if cell.in_user_space != 0 { Mode::User } else { Mode::Kernel },
        marks: Marks { cut: is_cut.then_some(Cut::DepthLimit), ..Marks::default() },
        state: State::numbered(cell.state as u32),
        ip: cell.ip,
        pid: Pid(cell.pid as i32),
        tid: Tid(cell.tid as i32),
        cpu,
        time: cell.first_time,
        count: cell.count,
        period: cell.period,
    };
    let stack = &frames[cell.first_frame as usize..][..cell.depth.into()];
    let (kernel, user) = stack.split_at(stack.len().min(cell.kernel_depth.into()));
    let kernel = trim.map_or(kernel, |trim| trim(kernel));
    let halves = [(marker::KERNEL, kernel), (marker::USER, user)]
        .into_iter()
        .filter(|(_, half)| !half.is_empty());
    let chain = halves.flat_map(|(marker, half)| [marker].into_iter().chain(half.iter().copied()));
    merged.put(&event.attr, chain, &[], out);
}
