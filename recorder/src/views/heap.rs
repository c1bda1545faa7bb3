//! Formats the figures that only allocations have: their bytes, the heap's peak and who held it, and the
//! resident size beside them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::format::Header;
use crate::format::event_kind::EventKind;
use crate::format::events::Event;
use crate::format::heap::{HeapFigure, HeapHistory};
use crate::format::ledger::{Ledger, Tally};
use crate::profile::collect::Profile;
use crate::text::{byte_size, counted, printable, shortened};

/// How many holders of the peak are named, and by how many of their frames.
const HOLDERS: usize = 5;
const HOLDER_FRAMES: usize = 4;
const MAX_NAME_CHARS: usize = 60;

/// The bytes that an event's samples stand for.
pub fn bytes(event: &Event, tally: &Tally) -> String {
    let [kept, filtered] = [tally.kept_period, tally.filtered_period].map(byte_size);
    let filtered =
        if tally.filtered > 0 { format!(", and {filtered} filtered") } else { String::new() };
    match event.attr.event_kind() {
        EventKind::Heap => format!("{kept} in use{filtered}"),
        _ => format!("{kept} allocated{filtered}"),
    }
}

/// At the end of what is shown. 0 if it is not known.
fn resident_bytes(ledger: &Ledger) -> u64 {
    let history = ledger.heap_history.as_ref();
    let of_selection = history.and_then(|it| Some(it.resident_at(it.until?))).filter(|&it| it > 0);
    of_selection.unwrap_or(ledger.heap[HeapFigure::Resident])
}

/// The resident size, for a caption. `None` if it is not known.
pub fn resident(ledger: &Ledger) -> Option<String> {
    let bytes = Some(resident_bytes(ledger)).filter(|&bytes| bytes > 0)?;
    Some(format!("the recorded processes have {} resident", byte_size(bytes)))
}

/// What the rows of the ledger's table do not say about the heap.
pub fn remarks(header: &Header, ledger: &Ledger) -> Vec<String> {
    let mut lines = Vec::new();
    if header.events.of_kind(EventKind::Heap).is_none() {
        return lines;
    }
    let figures = &ledger.heap;
    lines.extend(resident(ledger).map(|it| {
        format!("{it}, with code, stacks, the allocator's overhead and what they map themselves")
    }));
    lines.push(format!(
        "{} freed while recording",
        counted(figures[HeapFigure::Freed], "sampled block was", "sampled blocks were")
    ));
    if figures[HeapFigure::Released] > 0 {
        lines.push(format!(
            "{} more, of {}, went with processes that ended earlier; a --time that stops before that shows them",
            figures[HeapFigure::Released],
            byte_size(figures[HeapFigure::ReleasedBytes])
        ));
    }
    lines.extend(ledger.heap_history.iter().flat_map(|history| history_remarks(history)));
    lines.into_iter().map(|line| format!("heap: {line}")).collect()
}

fn history_remarks(history: &HeapHistory) -> Vec<String> {
    let &HeapHistory { peak_bytes, earlier_bytes, .. } = history;
    let mut lines = Vec::new();
    if history.since != Some(0) || history.until.is_some() {
        lines.push("what is in use, resident and at the peak is of the chosen time; the rest is of the whole file".into());
    }
    if earlier_bytes > 0 {
        lines.push(format!(
            "{} of what is in use was allocated before this file began, and is not in the peak",
            byte_size(earlier_bytes)
        ));
    }
    if peak_bytes > 0 {
        let flag = history.flag_for(history.peak_time).map(|flag| format!(", which {flag} shows"));
        lines.push(format!("the peak was {}{}", byte_size(peak_bytes), flag.unwrap_or_default()));
    }
    for (frames, bytes) in &history.peak_holders {
        let frames = Vec::from_iter(frames.iter().map(|name| shortened(name, MAX_NAME_CHARS)));
        let percent = 100.0 * *bytes as f64 / peak_bytes.max(1) as f64;
        lines.push(format!("  {percent:5.1}% {:>10}  {}", byte_size(*bytes), frames.join(" < ")));
    }
    lines
}

/// Why `heap` has no samples, if `alloc` has some.
pub fn why_empty(ledger: &Ledger) -> String {
    let peak = ledger.heap_history.as_ref().filter(|history| history.peak_bytes > 0);
    let peak = peak.and_then(|it| {
        Some(format!(
            "{} shows the peak of {}, and ",
            it.flag_for(it.peak_time)?,
            byte_size(it.peak_bytes)
        ))
    });
    format!(
        "no sampled block is still in use; {}--event alloc shows who allocated",
        peak.unwrap_or_default()
    )
}

/// See [`HeapHistory::peak_holders`]. `profile` has the heap at its peak.
pub fn holders(profile: &Profile) -> Vec<(Vec<String>, u64)> {
    let mut by_frames = BTreeMap::<_, u64>::new();
    for bucket in profile.buckets() {
        let name = |id| {
            printable(&profile.frames.label(&profile.machine.symbols, profile.frames.get(id)))
                .into()
        };
        let bytes = by_frames
            .entry(profile.frames_of(&bucket).take(HOLDER_FRAMES).map(name).collect())
            .or_default();
        *bytes = bytes.saturating_add(bucket.weight.period);
    }
    let mut holders = Vec::from_iter(by_frames);
    holders.sort_by_key(|&(_, bytes)| Reverse(bytes));
    holders.truncate(HOLDERS);
    holders
}

/// `None` if the recording has no heap.
pub fn json(header: &Header, ledger: &Ledger) -> Option<Value> {
    let figures = &ledger.heap;
    let peak = ledger.heap_history.as_ref().map(|history| {
        let holder = |(frames, bytes): &(_, _)| json!({ "frames": frames, "bytes": bytes });
        json!({
            "bytes": history.peak_bytes,
            "time": history.peak_time,
            "holders": Vec::from_iter(history.peak_holders.iter().map(holder)),
        })
    });
    Some(json!({
        "bytes": ledger.tally(header.events.of_kind(EventKind::Heap)?).kept_period,
        "earlier_bytes": ledger.heap_history.as_ref().map(|history| history.earlier_bytes),
        "resident_bytes": Some(resident_bytes(ledger)).filter(|&bytes| bytes > 0),
        "peak": peak,
        "freed": figures[HeapFigure::Freed],
        "released": figures[HeapFigure::Released],
        "released_bytes": figures[HeapFigure::ReleasedBytes],
        "unfollowed": figures[HeapFigure::Unfollowed],
        "lost_frees": figures[HeapFigure::LostFrees],
    }))
}
