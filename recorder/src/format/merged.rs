//! Writes the merged samples of `--aggregate`.

use super::sample::put_labels;
use bytes::{BufMut, BytesMut};
use recorder_common::waits::State;

use super::attr::{Attr, SampleType};
use super::note::Marks;
use super::record::{Kind, Mode, misc, put_record};
use super::{Pid, Tid};

/// Several samples merged into one, in the layout that [`Attr::mark_aggregated`] describes.
pub struct Merged {
    pub id: u64,
    pub mode: Mode,
    pub marks: Marks,
    pub state: State,
    pub ip: u64,
    pub pid: Pid,
    pub tid: Tid,
    pub cpu: u32,
    /// The time of the first of the samples.
    pub time: u64,
    pub count: u32,
    /// The sum of the samples' periods.
    pub period: u64,
}

impl Merged {
    pub fn put(
        &self,
        attr: &Attr,
        chain: impl Iterator<Item = u64> + Clone,
        labels: &[u8],
        out: &mut BytesMut,
    ) {
        let misc = self.mode as u16 | (self.state as u16) << misc::STATE_SHIFT;
        put_record(out, Kind::SAMPLE, self.marks.put_into(misc), |out| {
            let task = pair(self.pid.0 as u32, self.tid.0 as u32);
            let fields =
                [self.id, self.ip, task, self.time, pair(self.cpu, self.count), self.period];
            for word in fields {
                out.put_u64_le(word);
            }
            if attr.samples(SampleType::CALLCHAIN) {
                out.put_u64_le(chain.clone().count() as u64);
                chain.for_each(|word| out.put_u64_le(word));
            }
            // Only the event's unmerged samples need a weight or a cgroup, so these are zero.
            for field in [SampleType::WEIGHT, SampleType::CGROUP] {
                if attr.samples(field) {
                    out.put_u64_le(0);
                }
            }
            if attr.has_labels() {
                put_labels(labels, out);
            }
        });
    }
}

/// Packs two 32-bit fields into one word.
pub fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}
