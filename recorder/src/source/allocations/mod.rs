//! The source of allocations (`alloc`), and of those that are still in use (`heap`).
//!
//! Its samples are taken by probes, which `source::probes` attaches and keeps within their budget. This
//! module plans the events, [`search`]es binaries for the sites, and [`monitor`]s frees and the resident
//! size. The pipeline pairs the frees with their samples.

mod monitor;
mod own_heaps;
mod plan;
mod search;

use anyhow::Result;
use aya::Ebpf;
use zerocopy::IntoBytes;

pub use monitor::HeapMonitor;
pub use plan::align_heap;
pub use search::{AllocatorSearch, Findings, has_sampler};

use super::loader::Kernel;
use super::{Attach, Loader, Source};
use crate::bpf::{KernelFilter, Object, allocations};
use crate::format::Header;
use crate::format::event_kind::EventKind;
use crate::format::heap::{HeapFigure, HeapHistory};
use crate::format::ledger::Ledger;
use crate::plan::PlannedEvent;
use crate::text::{byte_size, counted, how_often};

/// The library that samples allocations, which `cargo xtask build-sampler` builds.
#[cfg(target_arch = "x86_64")]
pub static SAMPLER: &[u8] = include_bytes!("../../../sampler/x86_64.so");
#[cfg(target_arch = "aarch64")]
pub static SAMPLER: &[u8] = include_bytes!("../../../sampler/aarch64.so");

pub struct Allocations;

/// Like [`Kernel::load`], for the object of `alloc`.
pub fn load_object(
    event: &PlannedEvent,
    object: Object,
    kernel: &Kernel,
) -> Result<(KernelFilter, Ebpf)> {
    let btf = kernel.machine.types().btf();
    let settings = allocations::settings(event.spec.attr.config2, plan::follows_frees(event), btf);
    let mut object = object;
    allocations::size_maps(&mut object, &settings);
    object.globals.push(("ALLOCATION_SETTINGS", settings.as_bytes()));
    kernel.load(event, object)
}

impl Source for Allocations {
    /// The programs are loaded with those of the other probes.
    fn load(&self, _: &mut Loader) -> Result<Option<Attach>> {
        Ok(None)
    }

    fn warnings(&self, header: &Header, ledger: &Ledger) -> Vec<String> {
        use HeapFigure::*;
        const FALSE_LEAKS: &str = "so `heap` may show blocks as in use that were freed";
        let heap = &ledger.heap;
        let has_heap = header.events.of_kind(EventKind::Heap).is_some();
        let of_heap = |figure: u64| if has_heap { figure } else { 0 };
        let warnings = [
            (
                heap[LostFrees],
                format!(
                    "{} lost, {FALSE_LEAKS}; record with a larger --alloc-interval",
                    counted(heap[LostFrees], "free was", "frees were")
                ),
            ),
            (
                heap[UnseenReturns],
                format!(
                    "at least {} past the probes on the allocator, so the figures are too low; start \
                     the process with the library that `recorder sampler` writes",
                    counted(heap[UnseenReturns], "sampled call returned", "sampled calls returned")
                ),
            ),
            (
                of_heap(heap[Interruptions]),
                format!(
                    "{}, a process was without its probes for a moment, {FALSE_LEAKS}; record again",
                    how_often(heap[Interruptions])
                ),
            ),
            (
                of_heap(heap[OwnInterface]),
                format!(
                    "the target frees through its allocator's own interface, such as sdallocx, which \
                     a sampler does not see, {FALSE_LEAKS}; attach with -p to a process without the sampler"
                ),
            ),
            (
                of_heap(ledger.side_band_lost),
                "a process may have ended unseen, so `heap` may still have its blocks; record with \
                 a larger --side-band-pages"
                    .into(),
            ),
            (
                heap[Unfollowed],
                format!(
                    "there was no room to follow {} of allocations, which `heap` lacks; record with a \
                     larger --alloc-interval",
                    byte_size(heap[UnfollowedBytes])
                ),
            ),
            (
                heap[TwoSamplers],
                "a process has two samplers, so its allocations may count twice; attach to it with -p, \
                 and preload none"
                    .into(),
            ),
            (
                heap[PythonPools],
                "a Python takes its small objects from pools of its own, which are not seen; start it \
                 with PYTHONMALLOC=malloc, and without -I or -E"
                    .into(),
            ),
            (
                heap[PhpPools],
                "PHP takes its strings, arrays and objects from pools of its own, which are not seen \
                 unless it starts with USE_ZEND_ALLOC=0; add USE_TRACKED_ALLOC=1 to keep its memory_limit"
                    .into(),
            ),
            (
                heap[Ruby],
                "Ruby's objects are seen only by what they get from malloc, such as the contents of long \
                 strings and arrays; for the objects themselves, use ObjectSpace.dump_all"
                    .into(),
            ),
            (
                heap[Node],
                "V8's own heap does not come from malloc, and is not seen; use node --heap-prof, or \
                 v8.writeHeapSnapshot()"
                    .into(),
            ),
            (
                heap[Go],
                "Go's own heap does not come from malloc, and is not seen; use its runtime/pprof, or \
                 net/http/pprof's /debug/pprof/heap"
                    .into(),
            ),
            (
                heap[Java],
                "the JVM's own heap does not come from malloc, and is not seen; use Flight Recorder \
                 (jcmd PID JFR.start) or jcmd PID GC.class_histogram"
                    .into(),
            ),
        ];
        let due = warnings.into_iter().filter(|(figure, _)| *figure > 0).map(|(_, text)| text);
        due.chain(teardown_warning(ledger)).collect()
    }
}

fn teardown_warning(ledger: &Ledger) -> Option<String> {
    let (bytes, time) =
        (ledger.heap[HeapFigure::BeforeEndBytes], ledger.heap[HeapFigure::BeforeEndTime]);
    let whole = HeapHistory { since: Some(0), ..HeapHistory::default() };
    let history = ledger.heap_history.as_deref().unwrap_or(&whole);
    let is_shown = bytes > 0 && history.until.is_none_or(|until| until > time);
    let flag = history.flag_for(time).filter(|_| is_shown)?;
    Some(format!(
        "the program freed most of its {} as it ended, so `heap` has only what was left; to see it \
         before that, give `recorder report` or `export` {flag}",
        byte_size(bytes)
    ))
}
