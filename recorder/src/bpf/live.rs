//! Writes a filter that can be changed. See `recorder_common::live`.

use std::mem::offset_of;
use std::sync::atomic::Ordering;

use recorder_common::field::Field;
use recorder_common::live::{self, Contents};
use zerocopy::IntoBytes;

use super::settings::tested_by;
use crate::filter::Filter;
use crate::perf::shared::SharedMemory;

pub struct LiveFilter(pub(super) SharedMemory);

impl LiveFilter {
    /// While the version is odd, the program does not evaluate the filter and keeps every sample.
    pub fn set_version(&self, version: u64) {
        self.0.word(offset_of!(live::LiveFilter, version)).store(version, Ordering::SeqCst);
    }

    /// The program must not be evaluating the filter: either the version is odd, or the program is
    /// not attached yet.
    pub fn write(&self, filter: &Filter) {
        let program = *filter.program();
        let least_kept_ns = program.least_kept(Field::Wait);
        let contents = Contents { least_kept_ns, tested: tested_by(filter), program };
        self.0.store_words(offset_of!(live::LiveFilter, contents), contents.as_bytes());
    }
}
