//! Joins samples with the user half of their call chain, which the kernel can send later.

use bytes::BytesMut;
use foldhash::HashMap;

use super::Tid;
use super::record::Record;
use super::sample::{Sample, as_words, marker};

/// Above this size, the waiting samples are delivered with only their kernel frames.
const MAX_WAITING_BYTES: usize = 8 << 20;

/// The records of samples that wait for their CALLCHAIN_DEFERRED record, by thread.
#[derive(Default)]
pub struct Deferred {
    waiting: HashMap<Tid, Vec<u8>>,
    waiting_bytes: usize,
}

/// The cookie of a sample whose user frames are still to come.
#[inline]
pub fn cookie(sample: &Sample) -> Option<u64> {
    match sample.callchain {
        [.., marker, cookie] if marker.get() == marker::USER_DEFERRED => Some(cookie.get()),
        _ => None,
    }
}

impl Deferred {
    /// Holds a sample back. Returns whether too many are waiting.
    pub fn hold(&mut self, sample: &Sample) -> bool {
        self.waiting.entry(sample.tid).or_default().extend_from_slice(sample.record.bytes());
        self.waiting_bytes += sample.record.bytes().len();
        self.waiting_bytes > MAX_WAITING_BYTES
    }

    /// Removes and returns the records of one thread's waiting samples.
    pub fn take(&mut self, tid: Tid) -> Vec<u8> {
        let records = self.waiting.remove(&tid).unwrap_or_default();
        self.waiting_bytes -= records.len();
        records
    }

    pub fn take_all(&mut self) -> Vec<u8> {
        let mut threads: Vec<_> = self.waiting.keys().copied().collect();
        threads.sort_unstable();
        threads.into_iter().flat_map(|tid| self.take(tid)).collect()
    }
}

/// Writes `sample` with the frames of a CALLCHAIN_DEFERRED record in place of its cookie. It gets
/// no user frames if the record is absent or has a different cookie.
pub fn complete(sample: &Sample, user_half: Option<Record>, out: &mut BytesMut) {
    let kernel_frames = &sample.callchain[..sample.callchain.len() - 2];
    let user_frames = user_half
        .filter(|record| record.word(0) == cookie(sample))
        .and_then(|record| as_words(record.body()).get(2..)?.get(..record.word(1)? as usize))
        .unwrap_or_default();
    let chain = [kernel_frames, &[marker::USER.into()], user_frames].concat();
    sample.with_callchain(&chain).put(sample.attr, out);
}
