//! Makes a profile fit a collector's limits by merging its rarest stacks. The total stays the same.
//!
//! The heaviest stacks stay whole. The others keep only their leaf and their labels, so each
//! function's self time is still right. If that is still too many, the rarest keep only their
//! labels, and as a last resort they are merged into one sample without labels.

use std::cmp::Reverse;

use super::SampleKind;
use super::{Builder, LabelsId, Limits};
use crate::profile::frames::FrameId;
use crate::profile::histogram::{Histogram, Weight};

/// The root of every merged stack.
pub const MERGED_ROOT: &str = "[rare stacks]";

/// The percentage of the limits that may be used after each of the three steps. The rest is room
/// for the frame that exceeds a limit, and for the last sample.
const FULL_AFTER_WHOLE: usize = 80;
const FULL_AFTER_LEAVES: usize = 90;
const FULL_AFTER_LABELS: usize = 94;

impl Limits {
    fn percent(self, percent: usize) -> Self {
        Self { samples: self.samples / 100 * percent, bytes: self.bytes / 100 * percent }
    }
}

fn heaviest_first<K: Copy>(entries: impl Iterator<Item = (K, Weight)>) -> Vec<(K, Weight)> {
    let mut entries = Vec::from_iter(entries);
    entries.sort_by_key(|(_, weight)| Reverse(weight.period));
    entries
}

impl Builder<'_> {
    /// Adds all of the profile's samples, and a comment on those that were merged.
    pub(super) fn add_merging_rare_stacks(&mut self, limits: Limits) {
        let profile = self.profile;
        let root = self.location_named(MERGED_ROOT);
        let mut by_leaf = Histogram::<(LabelsId, FrameId)>::default();
        let mut stacks = 0;
        let mut samples = 0;
        for (bucket, weight) in heaviest_first(profile.buckets().map(|it| (it, it.weight))) {
            let labels = self.labels_id(bucket.context);
            let frames = profile.frames_of(&bucket);
            if !self.try_add(frames, None, labels, weight, limits.percent(FULL_AFTER_WHOLE)) {
                let leaf = profile.frames_of(&bucket).next().unwrap_or(bucket.leaf);
                by_leaf.add((labels, leaf), weight);
                stacks += 1;
                samples += weight.samples;
            }
        }
        let mut by_labels = Histogram::<LabelsId>::default();
        for (&(labels, leaf), weight) in heaviest_first(by_leaf.iter()) {
            let limits = limits.percent(FULL_AFTER_LEAVES);
            if !self.try_add([leaf], Some(root), labels, weight, limits) {
                by_labels.add(labels, weight);
            }
        }
        let mut rest = Histogram::<LabelsId>::default();
        for (&labels, weight) in heaviest_first(by_labels.iter()) {
            let limits = limits.percent(FULL_AFTER_LABELS);
            if !self.try_add([], Some(root), labels, weight, limits) {
                let unlabelled =
                    SampleKind { column: self.labels.get(labels).column, labels: Vec::new() };
                rest.add(self.labels.intern(unlabelled), weight);
            }
        }
        for (&unlabelled, weight) in rest.iter() {
            self.try_add([], Some(root), unlabelled, weight, Limits::NONE);
        }
        self.add_comment(&format!(
            "to fit {} stacks and {} bytes, the {stacks} rarest stacks, with {samples} samples, are \
             merged under {MERGED_ROOT}; the total is unchanged",
            limits.samples, limits.bytes
        ));
    }
}
